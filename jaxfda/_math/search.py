"""Choose bandwidths: a geometric scan against local minima, and then gradient descent."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from .._runtime.arrays import AnyArray, as_working, held_constant
from .._runtime.chunks import count_rows, map_chunks
from .._runtime.compiling import Options, compiled, repeat
from .arithmetic import choose, ratio, weighted_mean
from .descent import DescentState
from .tuning import LogSearch, Tuned

_EVALUATIONS = 32  # About how many a search makes.
_LEAST_SCANNED_ALONE = 2**20


class Totals(NamedTuple):
    """A held-out error, before it is divided by its weight."""

    error: Float[Array, ""]
    weight: Float[Array, ""]
    slope: Float[Array, "*p"] | None
    """The error's gradient in the bandwidths' logarithms."""


# Takes the bandwidths' logarithms, and whether the slope is needed.
HeldOutError: TypeAlias = Callable[[AnyArray, bool], Totals]


def summed_over_rows(
    terms: Callable[..., tuple[Array, Array]],
    rows: PyTree,
    *shared: PyTree,
    cost: int,
    **options: Any,
) -> HeldOutError:
    """The sum of `terms(chunk, bandwidth, *shared, **options)`: each row's error and weight."""
    rows, shared = held_constant((rows, shared))
    # On a small job, slopes that a scan does not need cost less than compiling without them.
    always = count_rows(rows) * cost < _LEAST_SCANNED_ALONE
    task = {"terms": terms, "options": tuple(options.items()), "repeats": _EVALUATIONS}

    def totals(logs: AnyArray, slope: bool) -> Totals:
        found = map_chunks(_evaluate, rows, logs, shared, cost=cost, slope=slope or always, **task)
        return jax.tree.map(lambda x: x.sum(0), found)

    return totals


def _evaluate(
    rows: PyTree, logs: Array, shared: tuple, *, terms: Callable, options: Options, slope: bool
) -> Totals:
    def errors(logs: Array) -> tuple[Array, tuple[Array, Array]]:
        found = terms(rows, jnp.exp(logs), *shared, **dict(options))
        return found[0], found

    slopes, found = jax.jacfwd(errors, has_aux=True)(logs) if slope else (None, errors(logs)[1])
    return Totals(found[0], found[1], slopes)


def robust_deviation(x: Float[Array, "n p"], weights: Float[Array, " n"]) -> Float[Array, " p"]:
    """Each column's standard deviation, or the width of its middle 80% if that is less."""
    deviation = jnp.sqrt(weighted_mean((x - weighted_mean(x, weights)[None]) ** 2, weights))
    ordered, count = jnp.sort(jnp.where(weights[:, None] > 0, x, jnp.inf), 0), jnp.sum(weights > 0)
    tail = jnp.maximum(count // 10, count > 4)
    width = ordered[count - 1 - tail] - ordered[tail]
    return jnp.where(width > 0, jnp.minimum(deviation, width), deviation)


class SearchRange(NamedTuple):
    """The bandwidths to try, as logarithms."""

    lower: Float[Array, "*p"]
    start: Float[Array, "*p"]
    """Where a scan starts. A descent may go on down to `lower`."""
    costly: Float[Array, "*p"]
    """Past this, a scan stops as soon as the error is clearly above its best."""
    upper: Float[Array, "*p"]

    @staticmethod
    def of(lower: Array, upper: Array, start: Any = None, costly: Any = None) -> "SearchRange":
        ends = lower, lower if start is None else start, upper if costly is None else costly, upper
        return SearchRange(*map(jnp.log, jax.lax.stop_gradient(ends)))


def scan_then_minimise(error: HeldOutError, limits: SearchRange, *, kinked: bool = False) -> Tuned:
    """The bandwidths with the least error.

    Several bandwidths are scanned together and then one at a time. If the error is `kinked`, as a
    compact kernel makes it, they are scanned again more finely, as a descent can stall on a ridge.
    """

    def scan(state: _Scan) -> _Scan:
        totals = error(state.trial, False)._replace(slope=None)
        return _scan_step(state, totals, limits, kinked=kinked)

    def descend(state: tuple[DescentState, Tuned, Any]) -> tuple[DescentState, Tuned, Any]:
        return _descent_step(state[0], error(state[0].point, True), limits)

    zero, infinity = as_working(0), as_working(np.inf)
    state = _Scan(limits.start, zero, zero, limits.upper, limits.upper, infinity)
    sweeps = len(_sweeps(limits.lower.shape, kinked))
    best = repeat(lambda state: state.sweep < sweeps, scan, state).best
    return repeat(lambda state: state[2], descend, _begin_descent(best, limits))[1]


class _Scan(NamedTuple):
    trial: Float[Array, "*p"]
    sweep: Int[Array, ""]
    step: Int[Array, ""]
    centre: Float[Array, "*p"]
    """The best trial before this sweep."""
    best: Float[Array, "*p"]
    least: Float[Array, ""]


def _sweeps(shape: tuple[int, ...], kinked: bool) -> list[tuple[np.ndarray, float, float]]:
    """For each sweep: which bandwidths move, how far from the best so far, and in what steps."""
    together = np.ones(shape, bool)
    apart = list(np.eye(together.size, dtype=bool)) if together.size > 1 else []
    sweeps = [(together, np.inf, 0.47), *((moving, np.inf, 1.1) for moving in apart)]
    if kinked:
        finer = [(moving, reach) for reach in (0.6, 0.15, 0.04) for moving in apart]
        sweeps += [(moving, reach, reach / 3) for moving, reach in finer or [(together, 0.35)]]
    return sweeps


@compiled
def _scan_step(state: _Scan, totals: Totals, limits: SearchRange, *, kinked: bool) -> _Scan:
    """Take note of the last trial's error, and choose the next trial."""
    plans = [jnp.asarray(np.array(x)) for x in zip(*_sweeps(state.best.shape, kinked), strict=True)]

    def plan(sweep: Array, centre: Array) -> tuple[Array, Array, Array, Array]:
        moving, reach, stride = (column[sweep] for column in plans)
        first = jnp.maximum(limits.start, centre - reach)
        length = jnp.minimum(limits.upper, centre + reach) - first
        steps = jnp.round(jnp.nan_to_num(length.max()) / stride)
        return moving, first, length, jnp.clip(steps, 1, 40)

    error = ratio(totals.error, totals.weight, jnp.nan)
    best, least = choose(error < state.least, (state.trial, error), (state.best, state.least))
    hopeless = jnp.all(state.trial > limits.costly) & (error > 1.02 * least)
    done = hopeless | (state.step >= plan(state.sweep, state.centre)[-1])
    following = state.sweep + 1, 0 * state.step, best
    sweep, step, centre = choose(done, following, (state.sweep, state.step + 1, state.centre))
    moving, first, length, steps = plan(sweep, centre)
    trial = jnp.where(moving, first + length * step / steps, best)
    return _Scan(trial, sweep, step, centre, best, least)


def _descent(limits: SearchRange) -> LogSearch:
    # A bandwidth is not worth knowing to better than a small fraction of a per cent.
    return LogSearch.between(limits.lower, limits.upper, None, 40, 1e-3)


@compiled
def _begin_descent(start: Array, limits: SearchRange) -> tuple[DescentState, Tuned, Array]:
    search = _descent(limits)
    state = search.minimiser.begin(start)
    return state, search.result(state.best), jnp.array(True)


@compiled
def _descent_step(
    state: DescentState, totals: Totals, limits: SearchRange
) -> tuple[DescentState, Tuned, Array]:
    """The next state, the result so far, and whether to go on."""
    search = _descent(limits)
    error, slope = (ratio(x, totals.weight, jnp.nan) for x in (totals.error, totals.slope))
    state = search.minimiser.advance(state, search.evaluation(state.point, error, slope))
    return state, search.result(state.best), search.minimiser.unfinished(state)
