"""Learn the automatic fit's metric, by gradient descent on its loss on held-out groups."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from .._math.arithmetic import contract, ratio, root
from .._math.ridge import cholesky_solver
from .censoring import beyond, draws
from .features import Features
from .location_scale import Points, Relevance, Trend, robust_precisions, scale_design, scale_of
from .losses import Level, expectile_loss, scored_levels

FOLDS = 5
_STEPS = 32
_OPTIMIZER = optax.adam(
    optax.linear_schedule(0.27, 0, _STEPS // 2, _STEPS // 2), b1=0.7, b2=0.95, eps=3e-2
)
_SMOOTHING = 0.6  # Of the pinball loss's corner, in units of the scale.
_LEAST_SCALE = 1e-4  # In units of the response's spread.


class Rows(NamedTuple):
    """Training data, with the response standardised."""

    points: Points
    y: Float[Array, " n"]
    censored: Bool[Array, " n"] | None
    weights: Float[Array, " n"]
    """They average 1 over the rows that have any."""
    groups: Int[Array, " n"]
    """Numbered in the order of their data. A group's fold is its number modulo `FOLDS`."""
    ranks: Int[Array, " n"]
    """Each row's place in that order."""

    def completed(self, trend: Array, scale: Array, round_: Array) -> Float[Array, " n"]:
        """The responses, with a draw from above each censored one: stochastic EM."""
        if self.censored is None:
            return self.y
        drawn = trend + scale * beyond((self.y - trend) / scale, draws(self.ranks, round_))
        return jnp.where(self.censored, drawn, self.y)


class Learnt(NamedTuple):
    """What tuning without one fold found."""

    pilot: Trend
    """A trend on the few landmarks used in tuning."""
    scale: Float[Array, " D+3"]
    """The coefficients of `scale_design`."""


class _Parameters(NamedTuple):
    """Changes to the log weights: a row for the slopes and a row for the metric."""

    families: Float[Array, "2 F"]
    own: Float[Array, "2 D"]
    amplitude: Float[Array, ""]

    def relevance(self, features: Features) -> Relevance:
        """Tuning starts from small slopes and wide bandwidths, which is nearly a constant."""
        shared = contract("kf,df->kd", self.families, features.families())
        slopes, metric = features.prior[None] + shared + self.own
        return Relevance(
            jnp.exp(slopes - 2), jnp.exp(metric - 0.75), jnp.exp(2 * self.amplitude - 1)
        )

    def penalty(self) -> Array:
        """A whole family moves far more freely than a feature by itself."""
        return 0.1 * (jnp.sum(self.families**2) + self.amplitude**2) + 4 * jnp.sum(self.own**2)


class _State(NamedTuple):
    parameters: _Parameters
    memory: optax.OptState
    fitted: Float[Array, " n"]
    """The trend at each row when it was last held out."""
    tails: Float[Array, " m"]
    """The standardised residuals' quantile or expectile at each level."""
    learnt: Learnt


def learn(
    fold: Array,
    rows: Rows,
    features: Features,
    landmarks: Array,
    edge: Array,
    levels: Level,
    quantile: bool,
) -> Learnt:
    """Tune on the rows outside a fold, so that the residuals in it stay honest.

    Each step fits the trend to three quarters of the groups, and follows the gradient of the loss
    on the rest, at the `levels` asked for. The scale takes one step of its own.
    """
    weights = jnp.where(rows.groups % FOLDS == fold, 0, rows.weights)
    numbers = rows.groups - (rows.groups + FOLDS - 1 - fold) // FOLDS
    count, size, levels = weights.sum(), len(features.prior), scored_levels(levels)
    improve_scale = scale_steps(rows, weights, features, edge)

    def advance(state: _State, step: Array) -> tuple[_State, None]:
        scale = scale_of(scale_design(rows.points, state.fitted, edge), state.learnt.scale)
        y = rows.completed(state.fitted, scale, step)
        held_out = _quarter(numbers, step) == step % 4
        held_out &= jnp.any(~held_out & (weights > 0))
        precisions = robust_precisions(y - state.fitted, scale, jnp.where(held_out, 0, weights))

        def objective(parameters: _Parameters) -> tuple[Array, tuple]:
            relevance = parameters.relevance(features)
            trend, fitted = Trend.fit(relevance, landmarks, rows.points, y, precisions)
            latest = jnp.where(held_out | (step == 0), jax.lax.stop_gradient(fitted), state.fitted)
            errors = (y - latest) / scale
            # A wild response counts as one that is ten scales out.
            counts = weights / jnp.maximum(jnp.abs(errors) / 10, 1) ** (1 if quantile else 2)
            tails = _better_tails(state.tails, errors, counts, levels, quantile)
            # This puts the pinball loss in the response's units. The expectile loss would need the
            # square, under which the few widest rows decide, and forecasts are worse.
            counts *= scale

            def total(errors: Array, counts: Array) -> Array:
                return jnp.sum(counts[None] * _loss(errors, tails, levels, quantile))

            loss = ratio(4 * total((y - fitted) / scale, counts * held_out), total(errors, counts))
            return loss + ratio(parameters.penalty(), count), (trend, latest, tails)

        gradient, (trend, fitted, tails) = jax.grad(objective, has_aux=True)(state.parameters)
        updates, memory = _OPTIMIZER.update(gradient, state.memory)
        parameters = optax.apply_updates(state.parameters, updates)
        learnt = Learnt(trend, improve_scale(state.learnt.scale, fitted, y))
        return _State(parameters, memory, fitted, tails, learnt), None  # pyright: ignore[reportArgumentType]

    families = features.families().shape[1]
    start = _Parameters(jnp.zeros((2, families)), jnp.zeros((2, size)), jnp.zeros(()))
    flat = Trend(start.relevance(features), jnp.zeros(size + len(landmarks)), jnp.zeros(()))
    nothing = (
        jnp.zeros_like(rows.y),
        jnp.zeros_like(levels.above),
        Learnt(flat, jnp.zeros(size + 3)),
    )
    state = _State(start, _OPTIMIZER.init(start), *nothing)
    return jax.lax.scan(advance, state, jnp.arange(_STEPS))[0].learnt


def _quarter(numbers: Int[Array, " n"], step: Array) -> Int[Array, " n"]:
    """Deals the groups into quarters, differently every four steps."""
    return (numbers + (numbers // 4) * (step // 4) + (numbers // 16) * (step // 16)) % 4


def _loss(errors: Array, tails: Array, levels: Level, quantile: bool) -> Float[Array, "m n"]:
    """`expectile_loss`; or `pinball_loss` with its corner rounded, to steady its gradient."""
    residuals, levels = errors[None] - tails[:, None], Level(*(x[:, None] for x in levels))
    if not quantile:
        return expectile_loss(residuals, levels)
    return _SMOOTHING * jax.nn.softplus(residuals / _SMOOTHING) - levels.below * residuals


def _better_tails(
    tails: Array, errors: Array, weights: Array, levels: Level, quantile: bool
) -> Float[Array, " m"]:
    """A bounded Newton step towards the constants that minimise `_loss`."""
    slope = jax.grad(lambda tails: jnp.sum(weights[None] * _loss(errors, tails, levels, quantile)))
    gradient, curvature = jax.jvp(slope, (tails,), (jnp.ones_like(tails),))
    return tails - gradient / jnp.maximum(jnp.maximum(curvature, jnp.abs(gradient)), 1e-30)


def scale_steps(
    rows: Rows, weights: Array, features: Features, edge: Array
) -> Callable[[Array, Array, Array], Array]:
    """A function that improves the scale's coefficients, by a step of Fisher scoring.

    The model is E|Y − m(X)| = s(X). The penalty is heavy-tailed: it holds most coefficients near
    zero, and lets go of the few that the data insist on.
    """
    summaries = np.where(features.is_summary(), max(20, 2 * features.is_summary().sum()), 1500)
    stiffness = np.r_[1e-3, summaries, 20, 20]
    # Responses vary more than their trend does, so this bounds the curvature at every step.
    widest = scale_design(rows.points, jnp.clip(rows.y, -30, 30), edge)
    solve = cholesky_solver(contract("nj,n,nk->jk", widest, weights, widest) + np.diag(stiffness))

    def improve(coefficients: Array, fitted: Array, y: Array) -> Array:
        design = scale_design(rows.points, fitted, edge)
        sizes = (jnp.abs(y - fitted) + _LEAST_SCALE) / scale_of(design, coefficients)
        # Beyond three scales a residual's pull levels off, so that a wild one has little.
        pull = jnp.where(sizes < 3, sizes, 9 - 36 / (sizes + 3)) - 1
        restraint = stiffness * coefficients / (1 + stiffness * coefficients**2 / 3)
        change = solve(contract("n,nk->k", weights * pull, design) - restraint)
        moved = ratio(jnp.sum(weights * contract("nk,k->n", design, change) ** 2), weights.sum())
        return coefficients + change / jnp.maximum(root(moved), 1)

    return improve
