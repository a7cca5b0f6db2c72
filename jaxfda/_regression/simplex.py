"""Minimise the pinball loss exactly, by walking from vertex to vertex.

A minimiser fits p of the points exactly. Each step releases one of them, slides along the edge that
this opens for as long as the loss falls, and takes up the point at which it stops.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from .._math.arithmetic import contract, ratio
from .._math.descent import Minimiser, largest
from .._math.least_squares import inverse
from .._math.selection import kth_smallest
from .._runtime.arrays import epsilon
from .._runtime.primitives import count_true
from .losses import Level, pinball_loss
from .problem import Problem


class _Vertex(NamedTuple):
    edges: Float[Array, "p k"]
    """How each fitted value rises as one held point's does, while the others stay."""
    heights: Float[Array, " p"]
    """The multiple of each edge that the fit holds: for a held point, its response."""
    held: Int[Array, " p"]
    """The points fitted exactly; −1 until one has been found."""
    optimal: Bool[Array, ""]
    steps: Int[Array, ""]


def _objective(residuals: Array, weights: Array, level: Level) -> Float[Array, ""]:
    """Eq. 6 of Laksaci et al. (2023), with the pinball loss."""
    return jnp.sum(weights * pinball_loss(residuals, level))


def fit_quantile(
    problem: Problem, level: Level, optimizer: optax.GradientTransformation | None
) -> tuple[Float[Array, ""], Bool[Array, ""]]:
    """The prediction, and whether the walk reached an optimal vertex."""
    start = jax.lax.stop_gradient(problem).least_squares()
    if optimizer is not None:
        start = _approach(
            jax.lax.stop_gradient(problem), jax.lax.stop_gradient(level), start, optimizer
        )
    fixed, level = jax.lax.stop_gradient((problem, level))
    count, size = fixed.design.shape
    weights, identified = fixed.weights, jnp.any(fixed.design != 0, -1)

    def pivot(vertex: _Vertex) -> _Vertex:
        edges, heights, held = vertex[:3]
        # Residuals are found afresh, so that a start far from the solution leaves no rounding.
        free = (jnp.arange(size)[None] != held[:, None]).all(0)
        residuals = jnp.where(free, jittered - sum(map(jnp.multiply, heights, edges)), 0)
        pull = jax.grad(_objective)(residuals, weights, level)
        gain, own = jnp.sum(edges * pull[None], -1), jnp.where(held >= 0, weights[held], 0)
        # The rates at which the loss falls as each held point's fit rises, and as it drops.
        rates = jnp.stack([gain - own * level.below, -gain - own * level.above])
        rounding = 16 * epsilon() * jnp.sum(jnp.abs(edges * pull[None]), -1)
        urgency = jnp.where(
            identified, jnp.where(held < 0, jnp.inf, rates.max(0) - rounding), -jnp.inf
        )
        released = jnp.argmax(urgency)
        rises = rates[0, released] >= rates[1, released]
        edge = jnp.where(rises, edges[released], -edges[released])

        # Each residual that changes sign on the way takes its share off that rate.
        ahead = (weights > 0) & (residuals * edge > 0) & (jnp.abs(edge) > 100 * epsilon())
        distance = jnp.where(ahead, residuals / jnp.where(ahead, edge, 1), jnp.inf)
        stop = kth_smallest(distance, rates[:, released].max(), weights * jnp.abs(edge))
        index = jnp.arange(size, dtype=float)  # A float minimum vectorises, unlike `argmax`.
        taken = jnp.where(distance == stop, index, size - 1).min().astype(jnp.int32)
        edge /= edge[taken]
        edges = (edges - edges[:, taken, None] * edge[None]).at[released].set(edge)
        optimal = (urgency[released] <= 0) | ~ahead.any()
        edges = jnp.where(index[None] == taken, (jnp.arange(count) == released)[:, None], edges)
        moved = edges, heights.at[released].set(jittered[taken]), held.at[released].set(taken)
        return _Vertex(*moved[:2], jnp.where(optimal, held, moved[2]), optimal, vertex.steps + 1)

    centre, jittered = _jittered(fixed.response, weights > 0)
    heights, unheld = start.at[0].add(-centre), jnp.full(count, -1, jnp.int32)
    initial = _Vertex(fixed.design, heights, unheld, jnp.array(False), jnp.array(0))
    vertex = jax.lax.while_loop(lambda v: ~v.optimal & (v.steps < 100 * count), pivot, initial)

    # The fit through the held points' true values is exact, and carries the derivatives.
    found = vertex.held >= 0
    system = jnp.where(found[:, None], problem.design.T[vertex.held], jnp.eye(count))
    coefficients = contract(
        "ij,j->i", inverse(system), jnp.where(found, problem.response[vertex.held], 0)
    )
    return problem.predict(coefficients), vertex.optimal & jnp.all(found == identified)


def _jittered(response: Array, used: Array) -> tuple[Array, Array]:
    """The centre of the bulk of the responses, and their distances from it, slightly jittered.

    Ties would let the walk stall. Each response moves by a share of its own size or of the bulk's,
    never of a wild value's.
    """

    def trimmed_mean(bulk: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        centre = ratio(jnp.sum(response, where=bulk), count_true(bulk))
        distances = jnp.abs(response - centre)
        spread = ratio(jnp.sum(distances, where=bulk), count_true(bulk))
        return bulk & (distances <= 1.5 * spread), (centre, spread)

    centres, spreads = jax.lax.scan(trimmed_mean, used, length=3)[1]
    centred = jnp.where(used, response - centres[-1], 0)
    # If the bulk is all one value, any jitter short of the next will do.
    nearest = jnp.min(jnp.where(jnp.abs(centred) > 4 * spreads[-1], jnp.abs(centred), jnp.inf))
    tied = spreads[-1] <= 16 * epsilon() * jnp.abs(centres[-1])
    bulk = jnp.where(tied, jnp.where(nearest < jnp.inf, nearest, 1), spreads[-1])
    draws = np.random.default_rng(0).uniform(-1, 1, len(response))
    return centres[-1], centred + epsilon() ** 0.65 * draws * (bulk + jnp.abs(centred) / 4)


def _approach(
    problem: Problem, level: Level, start: Array, optimizer: optax.GradientTransformation
) -> Array:
    """Where a user's optimiser gets to. It cannot land on a vertex, so the simplex goes on."""

    def loss(coefficients: Array) -> Array:
        return _objective(problem.residuals(coefficients), problem.weights, level)

    def evaluate(coefficients: Array) -> tuple[Array, Array, dict]:
        return *jax.value_and_grad(loss)(coefficients), {}

    minimiser = Minimiser(optimizer, lambda step, *_: largest(step) < 1e-4, 200)
    return minimiser.run(evaluate, minimiser.begin(start)).point
