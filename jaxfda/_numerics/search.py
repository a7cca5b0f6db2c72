"""Choose bandwidths: a geometric scan against local minima, then descent.

A large search on a CPU is driven from Python, so that each evaluation can use every core. Otherwise
the same steps compile into one program.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PyTree

from .arrays import AnyArray, is_concrete, numpy_for, own, view
from .chunks import is_shared_out, map_chunks
from .descent import Progress
from .linear import weighted_mean
from .ordering import own_order
from .records import Record
from .staging import compiled, repeat
from .tuning import LogSearch, Tuned

_MOST_SCORED = 2048


class MeanError(Record):
    """A loss that adds up over rows, which are arranged as for `map_chunks`.

    `terms(rows, bandwidth, *shared, **options)` gives each row's weighted error and its weight.
    """

    terms: Callable[..., tuple[Array, Array]] = eqx.field(static=True)
    rows: PyTree
    shared: tuple
    cost: int = eqx.field(static=True)
    options: tuple[tuple[str, Any], ...] = eqx.field(static=True, default=())

    def __call__(self, bandwidth: AnyArray) -> AnyArray:
        errors, weight = self._sums(self.terms, bandwidth, **dict(self.options))
        return errors / weight

    def with_slope(self, logs: AnyArray) -> tuple[AnyArray, AnyArray]:
        """The loss, and its gradient in the bandwidths' logarithms."""
        errors, slope, weight = self._sums(_with_slope, logs, terms=self.terms, given=self.options)
        return errors / weight, slope / weight

    def _sums(self, terms: Callable, at: AnyArray, /, **options: Any) -> list[AnyArray]:
        found = map_chunks(
            terms, self.rows, at, *self.shared, cost=self.cost, internal=True, **options
        )
        *sums, weight = (view(x).sum(0) for x in found)
        return [*sums, numpy_for(weight).where(weight > 0, weight, np.nan)]


def _with_slope(
    rows: PyTree, logs: Array, *shared: PyTree, terms: Callable, given: tuple
) -> tuple[Array, ...]:
    def of_logs(logs: Array) -> tuple[Array, tuple[Array, Array]]:
        errors, weights = terms(rows, jnp.exp(logs), *shared, **dict(given))
        return errors, (errors, weights)

    slope, (errors, weights) = jax.jacfwd(of_logs, has_aux=True)(logs)
    return errors, slope, weights


def scored_rows(
    keys: list[Array], used: Bool[Array, " n"]
) -> tuple[Int[Array, " k"], Bool[Array, " k"]]:
    """The rows on which to score a candidate, each against all others; and which of them count.

    At most 2,048, so that tuning takes linear time. They are spread evenly through the order of
    `keys`, so that neither the order of the rows nor their padding chooses them.
    """
    order, count = own_order(keys, used), used.sum()
    slots = jnp.arange(min(len(used), _MOST_SCORED))
    spread = ((slots + 0.5) * (count / _MOST_SCORED)).astype(slots.dtype)
    return order[jnp.where(count > _MOST_SCORED, spread, slots)], slots < count


def robust_deviation(x: Float[Array, "n p"], weights: Float[Array, " n"]) -> Float[Array, " p"]:
    """Each column's standard deviation, or the width of its middle 80% if that is less."""
    deviation = jnp.sqrt(weighted_mean((x - weighted_mean(x, weights)[None]) ** 2, weights))
    ordered, count = jnp.sort(jnp.where(weights[:, None] > 0, x, jnp.inf), 0), jnp.sum(weights > 0)
    tail = jnp.maximum(count // 10, count > 4)
    width = ordered[count - 1 - tail] - ordered[tail]
    return jnp.where(width > 0, jnp.minimum(deviation, width), deviation)


def scan_then_minimise(
    loss: MeanError,
    lower: Float[Array, "*p"],
    upper: Float[Array, "*p"],
    *,
    scan_from: Float[Array, "*p"] | None = None,
    kinked: bool = False,
    patience_from: float = np.inf,
) -> Tuned:
    """The bandwidths from `lower` to `upper` with the least loss.

    Several bandwidths are scanned together and then one at a time; and if the loss is `kinked`, as
    a compact kernel makes it, again more finely, since a descent can stall on a ridge. A scan
    starts at `scan_from`, by default `lower`. Past `patience_from` times that, where evaluations
    grow costly, it stops once the loss is clearly above its best.
    """
    options = {"kinked": kinked, "patience_from": patience_from}
    limits = lower, lower if scan_from is None else scan_from, upper
    if is_concrete((loss, limits)) and is_shared_out(loss.rows, loss.cost):
        with jax.core.eval_context():
            return _search(loss, *map(view, limits), **options)
    return _in_one_program(loss, *limits, **options)


def _search(
    loss: MeanError,
    lower: AnyArray,
    scan_from: AnyArray,
    upper: AnyArray,
    *,
    kinked: bool,
    patience_from: float,
) -> Tuned:
    def improve(state: tuple[Progress, AnyArray]) -> tuple[Progress, AnyArray]:
        value, slope = loss.with_slope(state[0].point)
        return _advance(state[0], own(value), own(slope), lower, upper)

    start = _begin(_scan(loss, scan_from, upper, kinked, patience_from), lower, upper)
    progress, _ = repeat(lambda state: state[1], improve, (start, np.True_))
    return _finish(progress, lower, upper)


_in_one_program = compiled(_search)


def _scan(
    loss: MeanError, lower: AnyArray, upper: AnyArray, kinked: bool, patience_from: float
) -> AnyArray:
    xp = numpy_for((loss, lower, upper))
    # Each sweep: which bandwidths move, how far from the best so far, and in what steps (as
    # logarithms).
    together = np.ones(lower.shape, bool)
    apart = list(np.eye(lower.size, dtype=bool)) if lower.size > 1 else []
    sweeps = [(together, np.inf, 0.47), *((moving, np.inf, 1.1) for moving in apart)]
    if kinked:
        finer = [(moving, reach) for reach in (0.6, 0.15, 0.04) for moving in apart]
        sweeps += [(moving, reach, reach / 3) for moving, reach in finer or [(together, 0.35)]]
    plans = [xp.asarray(column) for column in zip(*sweeps, strict=True)]

    def sweep(state: tuple[AnyArray, ...]) -> tuple[AnyArray, ...]:
        index, *found = state
        moving, reach, stride = (column[index] for column in plans)
        first = xp.maximum(lower, found[0] * xp.exp(-reach))
        stretch = xp.log(xp.minimum(upper, found[0] * xp.exp(reach)) / first)
        count = xp.clip(xp.round(xp.nan_to_num(stretch.max()) / stride), 1, 40)

        def advance(state: tuple[AnyArray, ...]) -> tuple[AnyArray, ...]:
            step, best, least, _ = state
            trial = own(xp.where(moving, first * xp.exp(stretch * step / count), best))
            value = loss(trial)
            best, least = (
                xp.where(value < least, trial, best),
                xp.where(value < least, value, least),
            )
            costly = xp.all(trial > patience_from * lower)
            return step + 1, best, least, costly & (value > 1.02 * least)

        state = xp.zeros(()), *found, xp.array(False)
        return index + 1, *repeat(lambda s: (s[0] <= count) & ~s[3], advance, state)[1:3]

    start = xp.array(0), upper, xp.array(np.inf, float)
    return repeat(lambda state: state[0] < len(sweeps), sweep, start)[1]


def _descent(lower: Array, upper: Array) -> LogSearch:
    # A bandwidth is not worth knowing to better than a small fraction of a per cent.
    return LogSearch.between(lower, upper, None, 40, 1e-3)


@compiled
def _begin(start: Array, lower: Array, upper: Array) -> Progress:
    return _descent(lower, upper).begin(start)


@compiled
def _advance(
    progress: Progress, loss: Array, slope: Array, lower: Array, upper: Array
) -> tuple[Progress, Array]:
    search = _descent(lower, upper)
    progress = search.walk.advance(progress, search.evaluation(progress.point, loss, slope))
    return progress, search.walk.unfinished(progress)


@compiled
def _finish(progress: Progress, lower: Array, upper: Array) -> Tuned:
    return _descent(lower, upper).result(progress.best)
