"""Find and test a change in a sequence of distributions."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._checks.arguments import as_array, as_count, as_key
from .._checks.messages import has_nan
from .._checks.printing import fields_text
from .._checks.types import Times
from .._data.labels import Labels
from .._data.pairing import companion
from .._data.resampling import Resampling
from .._data.sample import Design, read_sample
from .._data.series import Series
from .._distributions.exceedance import Exceedance, as_exceedance, choose_levels, tabulate
from .._distributions.laws import level_weights
from .._distributions.wasserstein import warn_of_missing
from .._math.arithmetic import ratio, weighted_mean
from .._runtime.arrays import AnyArray, as_working, epsilon, known, take, to_jax
from .._runtime.batches import Batches
from .._runtime.compiling import compiled
from .._runtime.primitives import running_sum
from .._runtime.sizes import padded_length
from .monte_carlo import replicate
from .significance import share_as_large

_FEWEST_TIMES = 8
# Searching for the change takes as much out of the residuals as fitting so many parameters would.
_PARAMETERS = 5


class ChangePoint(eqx.Module):
    """The result of `change_point`.

    Attributes:
        index: The position, among the curves as they were given, of the first after the change.
        statistic: The squared Wasserstein distance between the typical curves before and after,
            times n₁n₂/n for their numbers of curves.
        p_value: For the test that nothing changed.
    """

    index: Int[Array, ""]
    statistic: Float[Array, ""]
    p_value: Float[Array, ""]
    times: Array | None
    """The `order`, if it was traced."""
    labels: Labels | None = eqx.field(static=True)
    """The `order` otherwise, which may hold dates."""

    @property
    def order(self) -> AnyArray:
        """That curve's place in time, in the form in which `order` was given."""
        if self.labels is None:
            return jnp.take_along_axis(jnp.asarray(self.times), self.index[..., None], -1)[..., 0]
        return take(self.labels.ids, self.index if known(self.index) is None else known(self.index))

    def __repr__(self) -> str:
        return fields_text(self, "index", "order", "statistic", "p_value")


def change_point(
    exceedances: Exceedance,
    key: PRNGKeyArray,
    *,
    order: Times | str | None = None,
    replicates: int = 1999,
) -> ChangePoint:
    """The likeliest time at which a sequence of distributions changed, and whether it did.

    The change is put where splitting the curves in two most lowers their summed squared Wasserstein
    distance from the typical curve of each part. The p-value comes from flipping the signs of the
    residuals in blocks of time, whose length is chosen from the data, and searching again.

    A gradual trend also gives a small p-value, and a change near its middle. To compare the two,
    give `global_frechet` both the time and a column for coming after the change. That column's
    p-value will be too small, since its date was chosen from the data.

    Args:
        exceedances: The distributions. NaN ones are left out, with a warning.
        key: A JAX random key.
        order: Each one's place in time, or the name of an id column; by default its period,
            or else its position. Curves at one time stay together.
        replicates: How many sign flips to draw.

    Returns:
        Where the change is, its statistic and its p-value.

    Examples:
        >>> data = fda.datasets.fort_collins()
        >>> summers = fda.exceedance(data.average)
        >>> fda.change_point(summers, jax.random.key(0), order=data.year)
        ChangePoint(index=29, order=1929, statistic=109.8, p_value=0.0015)
    """
    batch, key = as_exceedance(exceedances, "exceedances", whole=False).clipped(), as_key(key)
    count, replicates = len(batch), as_count(replicates, "replicates", 1)
    warn_of_missing(batch, "search for a change")
    if order is None:
        order = np.arange(count) if batch.labels.edges is None else "period"
    design = Design(groups=np.arange(count), order=order)  # Ids in parts imply no groups here.
    sample = read_sample(batch.labels, None, design, ~has_nan(batch.observed.duration))
    found = known((sample.series, sample.complete))
    if found and (times := len(np.unique(found[0].place[found[1]]))) < _FEWEST_TIMES:
        raise ValueError(
            f"A change needs curves at {_FEWEST_TIMES} or more times, but there are too few: "
            f"{times}."
        )
    levels = choose_levels(None, batch)
    quantiles = tabulate(batch, levels)
    sample = sample.padded(padded_length(quantiles, 0))
    index, statistic, negligible, residuals, resampling = to_jax(
        _search(sample.fitted_to(quantiles), as_working(levels), sample.weights, sample.series)
    )

    def flipped(draw: Array) -> Array:
        factors = resampling.wild(jax.random.fold_in(key, draw))
        return _gains(residuals * factors[None], resampling.weights).max()

    p_value = share_as_large(statistic, replicate(Batches(flipped, replicates)), negligible)
    given = as_array(companion(order, None, batch.labels, "order"), "order")
    if known(given) is None:
        return ChangePoint(index, statistic, to_jax(p_value), given, None)
    return ChangePoint(index, statistic, to_jax(p_value), None, Labels(np.array(given), "given"))


def _gains(totals: Float[Array, "m n"], sizes: Float[Array, " n"]) -> Float[Array, " n"]:
    """The fall in the sum of squares from a split after each time, given each time's total."""
    before, count = running_sum(sizes), sizes.sum()
    sums = running_sum(totals)
    excess = sums - (before / count)[None] * sums[:, -1:]
    return jnp.sum(excess**2, 0) * ratio(count, before * (count - before))


@compiled
def _search(
    quantiles: Float[Array, "n m"], levels: Array, weights: Array, series: Series | None
) -> tuple[Array, Array, Array, Float[Array, "m n"], Resampling]:
    """The change's index, the statistic and its rounding; and each time's residuals and block."""
    assert series is not None
    scale, used = jnp.sqrt(level_weights(levels))[None], weights > 0

    def centred(among: Array) -> Array:
        mean = weighted_mean(quantiles, weights * among)
        return jnp.where((used & among)[:, None], (quantiles - mean[None]) * scale, 0)

    def by_time(terms: Array) -> Array:
        return jax.ops.segment_sum(terms, series.place, len(weights))

    totals, sizes = by_time(centred(used)).T, by_time(weights)
    gains = _gains(totals, sizes)
    possible = (sizes > 0) & (running_sum(sizes) < sizes.sum())
    after = used & (series.place > jnp.argmax(jnp.where(possible, gains, -1)))
    index = jnp.argmin(jnp.where(after, series.place, len(weights)))

    # A real change must not pass for dependence, so blocks suit what is left beside it.
    cut = series.with_blocks(centred(after) + centred(~after), weights, _PARAMETERS)
    blocks = jnp.zeros_like(cut.block).at[series.place].max(cut.block)
    # Centring took one block's worth out of the residuals.
    inflation = cut.inflation[0] / (1 - 1 / (blocks.max() + 1))
    negligible = (10 * epsilon()) ** 2 * jnp.sum((quantiles * scale) ** 2)
    statistic = jnp.where(possible.any(), gains.max(), jnp.nan)
    return index, statistic, negligible, totals, Resampling(sizes, blocks, None, inflation)
