"""Minimise a loss over positive parameters, such as bandwidths."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._checks.arguments import as_count, as_numbers, as_positive, require
from .._checks.messages import flagged, warn
from .._checks.printing import fields_text
from .._checks.types import Numbers
from .._runtime.arrays import as_working, epsilon, known, to_jax
from .._runtime.compiling import compiled
from .._runtime.sizes import trim
from .._runtime.tracing import Traced
from .arithmetic import choose, ratio
from .descent import Evaluation, Minimiser, Minimum, largest, with_step_halving


class Tuned(eqx.Module):
    """The result of `tune` or `select_bandwidth`.

    Attributes:
        value: The best parameters, shaped like the initial ones.
        loss: The loss there.
        converged: Whether the optimiser came to rest within its steps.
        at_edge: Whether any parameter lies at an end of its range.
        history: The least loss so far, after each step. Under a transformation it has a fixed
            length, and repeats the final loss after the first `steps` entries.
        path: The parameters that gave each entry of `history`.
        steps: How many times the loss and its gradient were evaluated.
    """

    value: PyTree
    loss: Float[Array, "..."]
    converged: Bool[Array, "..."]
    at_edge: Bool[Array, "..."]
    history: Float[Array, "... steps"]
    path: PyTree
    steps: Int[Array, "..."]

    def __repr__(self) -> str:
        return fields_text(self, "value", "loss", "converged", "at_edge", "steps")


def tune(
    loss: Callable[[PyTree], Numbers],
    init: PyTree,
    *,
    optimizer: optax.GradientTransformation | None = None,
    lower: PyTree = None,
    upper: PyTree = None,
    max_steps: int | None = None,
) -> Tuned:
    """Minimise a differentiable `loss` over positive parameters, with optax.

    The search runs on the parameters' logarithms, so it does not depend on their units. It finds
    a local minimum, which is a constant to any outer differentiation.

    Args:
        loss: A function from parameters to a scalar.
        init: Where to start: a positive number, or any pytree of positive arrays.
        optimizer: An optax optimiser that updates plain parameters, which `lookahead` does not.
            The default is L-BFGS with step halving.
        lower: A bound for every parameter, or a pytree of bounds like `init`.
        upper: Likewise.
        max_steps: By default 100, or 1,000 with an `optimizer`.

    Returns:
        The best parameters, with the loss there and the path that led to them.

    Examples:
        >>> tuned = fda.tune(lambda h: 4 / h + h, 0.1)
        >>> round(float(tuned.value), 2), bool(tuned.converged)
        (2.0, True)
    """
    start = jax.tree.map(lambda leaf: as_working(as_positive(leaf, "init")), init)
    lower, upper = _like(start, lower, "lower", 0.0), _like(start, upper, "upper", np.inf)
    pairs = zip(jax.tree.leaves(lower), jax.tree.leaves(upper), strict=True)
    if any(len(flagged(a > b)) for a, b in pairs):
        raise ValueError("`lower` must not exceed `upper`.")
    default_steps = 100 if optimizer is None else 1000
    steps = default_steps if max_steps is None else as_count(max_steps, "max_steps", 1, 10**6)

    def of_logs(point: PyTree) -> Array:
        value = jnp.asarray(loss(jax.tree.map(jnp.exp, point)), float)
        if value.size != 1:
            raise ValueError(f"`loss` must return a scalar, but gave shape {value.shape}.")
        return value.reshape(())

    with_gradient = Traced.of(jax.value_and_grad(of_logs), start)
    tuned = _tune(with_gradient, start, lower, upper, optimizer=optimizer, steps=steps)
    if (least := known(tuned.loss)) is not None:
        if not np.isfinite(least):
            raise ValueError("`loss` is not finite at `init`. Start where it can be evaluated.")
        if not tuned.converged and tuned.steps == 1 < steps:
            warn(
                "`tune` had not converged: `loss` has no slope at `init`. If it moves in jumps, as "
                "a quantile fit's `cv_error` does, compare its values instead."
            )
        elif not tuned.converged:
            warn(
                f"`tune` had not converged after {int(tuned.steps)} steps. Check `.history`, or "
                "raise `max_steps`."
            )
    return trimmed(tuned)


def _like(start: PyTree, bound: PyTree, name: str, default: float) -> PyTree:
    def spread(limit: Any, parameters: PyTree) -> PyTree:
        array = as_numbers(default if limit is None else limit, name)
        array = as_working(require(array, lambda x: x >= 0, name, "non-negative"))
        return jax.tree.map(lambda _: array, parameters)

    return jax.tree.map(spread, bound, start, is_leaf=lambda node: node is None)


@compiled
def _tune(
    with_gradient: Traced,
    start: PyTree,
    lower: PyTree,
    upper: PyTree,
    *,
    optimizer: Any,
    steps: int,
) -> Tuned:
    with_gradient = jax.lax.stop_gradient(with_gradient)
    start, low, high = jax.tree.map(jnp.log, jax.lax.stop_gradient((start, lower, upper)))
    search = LogSearch.between(low, high, optimizer, steps, epsilon() ** 0.55)

    def evaluate(point: PyTree) -> Evaluation:
        fixed = jax.lax.stop_gradient(point)
        loss, gradient = with_gradient(fixed)
        # A line search differentiates the loss itself, and this gives it the same gradient.
        loss += optax.tree.vdot(
            jax.tree.map(jnp.nan_to_num, gradient), optax.tree.sub(point, fixed)
        )
        return search.evaluation(point, loss, gradient)

    tuned = search.result(search.minimiser.run(evaluate, search.minimiser.begin(start)))
    # With no slope at the start, nothing shows that the start is a minimum.
    flat = (tuned.steps == 1) & ~tuned.at_edge
    return dataclasses.replace(tuned, converged=tuned.converged & ~flat)


class LogSearch(NamedTuple):
    """A descent on the logarithms of positive parameters, within bounds."""

    minimiser: Minimiser
    low: PyTree
    high: PyTree

    @staticmethod
    def between(
        low: PyTree, high: PyTree, optimizer: Any, max_steps: int, tolerance: float
    ) -> "LogSearch":
        """`low` and `high` are logarithms, and `tolerance` is the step in them at which to stop."""

        def finished(step: PyTree, gradient: PyTree, extras: dict[str, Any]) -> Array:
            still = largest(step) <= tolerance
            if optimizer is None:
                return still & jnp.isfinite(largest(gradient))
            # Another optimiser may pause far from a minimum, so the slope must have gone as well.
            return still & (largest(gradient) <= 1e-2 * jnp.abs(extras["loss"]) + epsilon() ** 0.5)

        def constrain(point: PyTree) -> PyTree:
            return jax.tree.map(jnp.clip, point, low, high)

        chosen = _default_optimizer() if optimizer is None else optimizer
        return LogSearch(Minimiser(chosen, finished, max_steps, constrain, record=True), low, high)

    def evaluation(self, point: PyTree, loss: Array, gradient: PyTree) -> Evaluation:
        gradient = jax.tree.map(_along_bounds, gradient, point, self.low, self.high)
        return loss, gradient, {"loss": loss}

    def result(self, found: Minimum) -> Tuned:
        edges = jax.tree.map(
            lambda x, a, b: jnp.any((x <= a) | (x >= b)), found.point, self.low, self.high
        )
        rows = jnp.minimum(jnp.arange(self.minimiser.max_steps), found.steps - 1)
        path, history = jax.tree.map(lambda past: past[rows], found.history)
        value, path = jax.tree.map(jnp.exp, (found.point, path))
        failed = ~jnp.isfinite(found.loss)
        value, least = jax.tree.map(lambda x: jnp.where(failed, jnp.nan, x), (value, found.loss))
        at_edge = jnp.any(jnp.stack(jax.tree.leaves(edges)))
        return Tuned(value, least, found.converged, at_edge, history, path, found.steps)


def trimmed(tuned: Tuned) -> Tuned:
    """A result for the user, with its history cut to the steps taken if their number is known."""
    if (steps := known(tuned.steps)) is not None:
        cut = functools.partial(trim, length=int(steps.max()), axis=steps.ndim)
        history, path = jax.tree.map(cut, (tuned.history, tuned.path))
        tuned = dataclasses.replace(tuned, history=history, path=path)
    return to_jax(tuned)


def _along_bounds(gradient: Array, point: Array, low: Array, high: Array) -> Array:
    return jnp.where(
        ((point <= low) & (gradient > 0)) | ((point >= high) & (gradient < 0)), 0, gradient
    )


@functools.cache
def _default_optimizer() -> optax.GradientTransformation:
    """L-BFGS that ignores the loss's scale, restarts where it is concave, and takes short steps."""
    lbfgs = optax.scale_by_lbfgs(memory_size=6)

    def update(updates: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        memory, unit = state
        moved = optax.tree.sub(params, memory.params)
        bent = optax.tree.sub(optax.tree.scale(unit, updates), memory.updates)
        restart = (memory.count == 0) | jnp.less_equal(optax.tree.vdot(moved, bent), 0)
        memory = choose(restart, lbfgs.init(params), memory)
        unit = jnp.where(restart, ratio(0.25, largest(updates)), unit)
        direction, memory = lbfgs.update(optax.tree.scale(unit, updates), memory, params)
        # A parameter held at a bound has no gradient, and must not drag the others.
        direction = jax.tree.map(lambda d, g: jnp.where(g == 0, 0, d), direction, updates)
        return optax.tree.scale(-1 / jnp.maximum(largest(direction), 1), direction), (memory, unit)

    steps = optax.GradientTransformation(lambda params: (lbfgs.init(params), jnp.ones(())), update)
    return with_step_halving(steps)
