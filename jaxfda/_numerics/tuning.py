"""Minimise a loss over positive parameters, such as bandwidths."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .arrays import epsilon, is_concrete, to_jax
from .checks import as_count, as_numbers, as_positive, require, warn
from .descent import choose, descend, largest, with_step_halving
from .linear import ratio
from .padding import trim

_MOST_SCORED = 2048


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


def tune(
    loss: Callable[[Any], Any],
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
        optimizer: Any optax optimiser. The default is L-BFGS with step halving.
        lower: A bound for every parameter, or a pytree of bounds like `init`.
        upper: Likewise.
        max_steps: By default 100, or 1,000 with an `optimizer`.

    Examples:
        >>> tuned = fda.tune(lambda h: 4 / h + h, 0.1)
        >>> round(float(tuned.value), 2), bool(tuned.converged)
        (2.0, True)
    """
    start = jax.tree.map(lambda leaf: to_jax(as_positive(leaf, "init")), init)
    lower, upper = _like(start, lower, "lower", 0.0), _like(start, upper, "upper", np.inf)
    pairs = zip(jax.tree.leaves(lower), jax.tree.leaves(upper), strict=True)
    if is_concrete((lower, upper)) and any(np.any(np.asarray(a) > np.asarray(b)) for a, b in pairs):
        raise ValueError("`lower` must not exceed `upper`.")
    default_steps = 100 if optimizer is None else 1000
    steps = default_steps if max_steps is None else as_count(max_steps, "max_steps", 1)
    tuned = _tune(loss, start, lower, upper, optimizer, steps)
    if is_concrete(tuned.loss):
        if not np.isfinite(np.asarray(tuned.loss)):
            raise ValueError("`loss` is not finite at `init`. Start where it can be evaluated.")
        if not tuned.converged:
            warn(
                f"`tune` had not converged after {int(tuned.steps)} steps. Check `.history`, or "
                "raise `max_steps`."
            )
    return trimmed(tuned)


def _like(start: PyTree, bound: PyTree, name: str, default: float) -> PyTree:
    def spread(limit: Any, parameters: PyTree) -> PyTree:
        array = as_numbers(default if limit is None else limit, name)
        array = to_jax(require(array, lambda x: x >= 0, name, "non-negative"))
        return jax.tree.map(lambda _: array, parameters)

    return jax.tree.map(spread, bound, start, is_leaf=lambda node: node is None)


@eqx.filter_jit
def _tune(
    loss: Callable, start: PyTree, lower: PyTree, upper: PyTree, optimizer: Any, steps: int
) -> Tuned:
    # Traced values that the loss closes over are made explicit, to keep derivatives out of the
    # loop.
    explicit, constants = jax.closure_convert(lambda parameters: loss(parameters), start)
    constants = jax.lax.stop_gradient(constants)
    return minimise(lambda p: explicit(p, *constants), start, lower, upper, optimizer, steps)


def minimise(
    loss: Callable[[PyTree], Array],
    start: PyTree,
    lower: PyTree,
    upper: PyTree,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 40,
    *,
    tolerance: float | None = None,
    forward: bool = False,
) -> Tuned:
    """`tune` for checked arrays, inside a compiled function.

    `tolerance` is the relative change of the parameters at which to stop. `forward` differentiates
    in forward mode, which is cheaper for a few parameters.
    """
    start, low, high = jax.tree.map(jnp.log, jax.lax.stop_gradient((start, lower, upper)))
    least_step = epsilon() ** 0.55 if tolerance is None else tolerance

    def of_logs(point: PyTree) -> tuple[Array, Array]:
        value = jnp.asarray(loss(jax.tree.map(jnp.exp, point)), float)
        if value.size != 1:
            raise ValueError(f"`loss` must return a scalar, but gave shape {value.shape}.")
        return value.reshape(()), value.reshape(())

    def evaluate(point: PyTree) -> tuple[Array, PyTree, dict[str, Any]]:
        gradient, value = (jax.jacfwd if forward else jax.grad)(of_logs, has_aux=True)(point)
        return value, jax.tree.map(_along_bounds, gradient, point, low, high), {"loss": value}

    def finished(step: PyTree, gradient: PyTree, extras: dict[str, Any]) -> Array:
        still = largest(step) <= least_step
        if optimizer is None:
            return still & jnp.isfinite(largest(gradient))
        # Another optimiser may pause far from a minimum, so the slope must have gone as well.
        return still & (largest(gradient) <= 1e-2 * jnp.abs(extras["loss"]) + epsilon() ** 0.5)

    def constrain(point: PyTree) -> PyTree:
        return jax.tree.map(jnp.clip, point, low, high)

    result = descend(
        evaluate,
        constrain(start),
        _default_optimizer() if optimizer is None else optimizer,
        finished=finished,
        max_steps=max_steps,
        constrain=constrain,
        record=True,
    )
    edges = jax.tree.map(lambda x, a, b: jnp.any((x <= a) | (x >= b)), result.point, low, high)
    rows = jnp.minimum(jnp.arange(max_steps), result.steps - 1)
    path, history = jax.tree.map(lambda trail: trail[rows], result.trail)
    value, path = jax.tree.map(jnp.exp, (result.point, path))
    failed = ~jnp.isfinite(result.loss)
    value, least = jax.tree.map(lambda x: jnp.where(failed, jnp.nan, x), (value, result.loss))
    at_edge = jnp.any(jnp.stack(jax.tree.leaves(edges)))
    return Tuned(value, least, result.converged, at_edge, history, path, result.steps)


def trimmed(tuned: Tuned) -> Tuned:
    """Cut the history of a concrete result to the steps taken."""
    if not is_concrete(tuned):
        return tuned
    steps, axis = int(np.max(np.asarray(tuned.steps))), tuned.steps.ndim
    history, path = jax.tree.map(
        lambda leaf: trim(leaf, steps, axis=axis), (tuned.history, tuned.path)
    )
    return Tuned(
        tuned.value, tuned.loss, tuned.converged, tuned.at_edge, history, path, tuned.steps
    )


def scored_rows(count: int) -> np.ndarray:
    """The rows on which to score a candidate, each against all others.

    At most 2,048, so that tuning takes linear time; drawn at random, since a regular stride could
    fall in step with a panel's sites.
    """
    if count <= _MOST_SCORED:
        return np.arange(count, dtype=np.int32)
    return np.sort(np.random.default_rng(0).choice(count, _MOST_SCORED, replace=False)).astype(
        np.int32
    )


def scan_then_minimise(
    loss: Callable[[Array], Array],
    lower: Float[Array, "*p"],
    upper: Float[Array, "*p"],
    *,
    kinked: bool = False,
    patience_from: float = np.inf,
) -> Tuned:
    """Choose bandwidths: a geometric scan from `lower` to `upper` against local minima, then
    descent.

    Several bandwidths are scanned together and then one at a time; and if the loss is `kinked`, as
    a compact kernel makes it, again more finely, since a descent can stall on a ridge. Past
    `patience_from` times `lower`, where evaluations grow costly, a scan stops once the loss is
    clearly above its best.
    """
    # Each sweep: which bandwidths move, how far from the best so far, and in what steps (as
    # logarithms).
    together = np.ones(lower.shape, bool)
    apart = list(np.eye(lower.size, dtype=bool)) if lower.size > 1 else []
    sweeps = [(together, np.inf, 0.47), *((moving, np.inf, 1.1) for moving in apart)]
    if kinked:
        finer = [(moving, reach) for reach in (0.6, 0.15, 0.04) for moving in apart] or [
            (together, 0.35)
        ]
        sweeps += [(moving, reach, reach / 3) for moving, reach in finer]

    def sweep(found: tuple[Array, ...], plan: tuple) -> tuple[tuple[Array, ...], None]:
        moving, reach, stride = plan
        first = jnp.maximum(lower, found[0] * jnp.exp(-reach))
        stretch = jnp.log(jnp.minimum(upper, found[0] * jnp.exp(reach)) / first)
        count = jnp.clip(jnp.round(jnp.nan_to_num(stretch.max()) / stride), 1, 40)

        def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
            step, best, least, _ = state
            trial = jnp.where(moving, first * jnp.exp(stretch * step / count), best)
            value = loss(trial)
            best, least = choose(value < least, (trial, value), (best, least))
            costly = jnp.all(trial > patience_from * lower)
            return step + 1, best, least, costly & (value > 1.02 * least)

        state = jnp.zeros(()), *found, jnp.array(False)
        return jax.lax.while_loop(lambda s: (s[0] <= count) & ~s[3], advance, state)[1:3], None

    plans = tuple(np.array(column) for column in zip(*sweeps, strict=True))
    (best, _), _ = jax.lax.scan(sweep, (upper, jnp.array(jnp.inf, float)), plans)
    # A bandwidth is not worth knowing to better than a small fraction of a per cent.
    return minimise(loss, best, lower, upper, tolerance=1e-3, forward=True)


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
