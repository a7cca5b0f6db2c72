"""The one optax loop, and the step control that the default optimisers share."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from .arrays import epsilon

Tree = TypeVar("Tree")


class Descent(NamedTuple):
    """The best point found, and the best so far after each step (if recorded)."""

    point: PyTree
    loss: Float[Array, ""]
    converged: Bool[Array, ""]
    steps: Int[Array, ""]
    trail: Any


def choose(condition: Array, first: Tree, second: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)


def largest(tree: PyTree) -> Array:
    return jnp.max(jnp.stack([jnp.max(jnp.abs(leaf)) for leaf in jax.tree.leaves(tree)]))


def _no_worse(loss: Array, best: Array) -> Array:
    # Near a minimum, losses differ only by rounding, and the later point is the better one.
    return (loss <= best + 8 * epsilon() * jnp.abs(best)) & jnp.isfinite(loss)


def descend(
    evaluate: Callable[[PyTree], tuple[Array, PyTree, dict[str, Any]]],
    start: PyTree,
    optimizer: optax.GradientTransformation,
    *,
    finished: Callable[[PyTree, PyTree, dict[str, Any]], Array],
    max_steps: int,
    constrain: Callable[[PyTree], PyTree] = lambda point: point,
    record: bool = False,
) -> Descent:
    """Run `optimizer` until `finished(step, gradient, extras)`.

    `evaluate` gives the loss, its gradient and `extras`, which the optimiser is passed. It is
    called in one place only, because it is most of what gets compiled.
    """
    optimizer = optax.with_extra_args_support(optimizer)

    def advance(state: tuple[PyTree, Any, Descent]) -> tuple[PyTree, Any, Descent]:
        point, memory, best = state
        loss, gradient, extras = evaluate(point)
        updates, memory = optimizer.update(
            gradient,
            memory,
            point,
            value=loss,
            grad=gradient,
            value_fn=lambda p, extras=None: evaluate(p)[0],
            extras=extras,
        )
        following = constrain(optax.apply_updates(point, updates))
        done = finished(optax.tree.sub(following, point), gradient, extras)
        found = choose(
            _no_worse(loss, best.loss) | (done & jnp.isfinite(loss)),
            (point, loss),
            (best.point, best.loss),
        )
        trail = (
            jax.tree.map(lambda past, now: past.at[best.steps].set(now), best.trail, found)
            if record
            else None
        )
        return (
            following,
            memory,
            Descent(*found, done & jnp.isfinite(found[1]), best.steps + 1, trail),
        )

    def unfinished(state: tuple[PyTree, Any, Descent]) -> Array:
        point, _, best = state
        hopeless = (best.steps > 0) & ~jnp.isfinite(best.loss) | ~jnp.isfinite(largest(point))
        return ~best.converged & (best.steps < max_steps) & ~hopeless

    nothing = start, jnp.array(jnp.inf, float)
    trail = (
        jax.tree.map(lambda x: jnp.full((max_steps, *x.shape), jnp.nan), nothing)
        if record
        else None
    )
    initial = Descent(*nothing, jnp.array(False), jnp.array(0), trail)
    return jax.lax.while_loop(unfinished, advance, (start, optimizer.init(start), initial))[2]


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
