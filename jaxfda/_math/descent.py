"""The one optax loop, and the step control that the default optimisers share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._runtime.arrays import epsilon
from .arithmetic import choose

# A loss, its gradient, and extras for the optimiser.
Evaluation = tuple[Array, PyTree, dict[str, Any]]


class Minimum(NamedTuple):
    """The best point found, and the best so far after each step (if recorded)."""

    point: PyTree
    loss: Float[Array, ""]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    history: Any


def largest(tree: PyTree) -> Array:
    return jnp.max(jnp.stack([jnp.max(jnp.abs(leaf)) for leaf in jax.tree.leaves(tree)]))


def _no_worse(loss: Array, best: Array) -> Array:
    # Near a minimum, losses differ only by rounding, and the later point is the better one.
    return (loss <= best + 8 * epsilon() * jnp.abs(best)) & jnp.isfinite(loss)


class DescentState(NamedTuple):
    point: PyTree
    """Where to evaluate next."""
    memory: Any
    """The optimiser's own state."""
    best: Minimum


class Minimiser(NamedTuple):
    """How to run `optimizer` until `finished(step, gradient, extras)`."""

    optimizer: optax.GradientTransformation
    finished: Callable[[PyTree, PyTree, dict[str, Any]], Array]
    max_steps: int
    constrain: Callable[[PyTree], PyTree] = lambda point: point
    record: bool = False

    def run(self, evaluate: Callable[[PyTree], Evaluation], start: DescentState) -> Minimum:
        """`evaluate` is called in one place only, because it is most of what gets compiled."""

        def advance(state: DescentState) -> DescentState:
            return self.advance(state, evaluate(state.point), lambda p, extras=None: evaluate(p)[0])

        return jax.lax.while_loop(self.unfinished, advance, start).best

    def begin(self, start: PyTree) -> DescentState:
        nothing = self.constrain(start), jnp.array(jnp.inf, float)
        history = None
        if self.record:
            history = jax.tree.map(
                lambda x: jnp.full((self.max_steps, *x.shape), jnp.nan, float), nothing
            )
        best = Minimum(*nothing, jnp.array(False), jnp.array(0, int), history)
        return DescentState(best.point, self.optimizer.init(best.point), best)

    def advance(
        self, state: DescentState, evaluation: Evaluation, value_fn: Callable | None = None
    ) -> DescentState:
        (point, memory, best), (loss, gradient, extras) = state, evaluation
        updates, memory = optax.with_extra_args_support(self.optimizer).update(
            gradient, memory, point, value=loss, grad=gradient, value_fn=value_fn, extras=extras
        )
        following = self.constrain(optax.apply_updates(point, updates))
        done = self.finished(optax.tree.sub(following, point), gradient, extras)
        better = _no_worse(loss, best.loss) | (done & jnp.isfinite(loss))
        found = choose(better, (point, loss), (best.point, best.loss))
        history = None
        if self.record:
            history = jax.tree.map(
                lambda past, now: past.at[best.steps].set(now), best.history, found
            )
        best = Minimum(*found, done & jnp.isfinite(found[1]), best.steps + 1, history)
        return DescentState(following, memory, best)

    def unfinished(self, state: DescentState) -> Array:
        point, _, best = state
        hopeless = (best.steps > 0) & ~jnp.isfinite(best.loss) | ~jnp.isfinite(largest(point))
        return ~best.converged & (best.steps < self.max_steps) & ~hopeless


class _Anchor(NamedTuple):
    point: PyTree
    loss: Array
    memory: Any


def with_step_halving(
    propose: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Take `propose`'s step, and whenever the loss rises, come halfway back.

    Unlike a line search it never calls the loss itself, so the loss is compiled only once.
    """

    propose = optax.with_extra_args_support(propose)

    def init(params: PyTree) -> _Anchor:
        return _Anchor(params, jnp.array(jnp.inf, float), propose.init(params))

    def update(
        updates: PyTree, state: Any, params: PyTree = None, **extras: Any
    ) -> tuple[PyTree, Any]:
        step, memory = propose.update(updates, state.memory, params, **extras)
        retreat = optax.tree.scale(0.5, optax.tree.sub(state.point, params))
        accepted = _no_worse(extras["value"], state.loss) & jnp.isfinite(largest(step))
        return choose(accepted, (step, _Anchor(params, extras["value"], memory)), (retreat, state))

    return optax.GradientTransformationExtraArgs(init, update)
