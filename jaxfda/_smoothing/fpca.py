"""Functional principal component analysis, of dense or sparse curves."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._checks.arguments import as_count
from .._checks.messages import flagged, has_nan, listing, warn
from .._checks.printing import fields_text
from .._checks.types import Frame, Times
from .._data.curves import Curves, as_curves
from .._data.labels import Labels
from .._data.tables import long_frame
from .._math.arithmetic import contract
from .._runtime.arrays import AnyArray, epsilon, known, on_host, surely, to_jax, where
from .._runtime.compiling import compiled
from .._runtime.precise import Precise
from .._runtime.sizes import trim
from . import sparse
from .decomposition import decompose
from .dense import padded_rows
from .design import dense_grid, is_dense, sample_range
from .factors import MOST_COMPONENTS
from .grids import as_grid, locate, place, unbroken_sampling


class FPCA(eqx.Module):
    """The result of `fpca`.

    Attributes:
        mean: μ, as one curve over the sample's range of times.
        components: The K eigenfunctions φₖ at the same times, numbered from 1. They are orthonormal
            in L², and signed so that ∫ φₖ eˢ is positive, as s goes from 0 to 1 over the range.
        variances: The eigenvalues λₖ, largest first, in units of value² × time.
        scores: ξᵢₖ, `(n, K)`, with a row for each curve in the order given.
        noise: The variance of a reading about its curve, averaged over time.
        curves: The sample.
    """

    mean: Curves
    components: Curves
    variances: Float[Array, " K"]
    scores: Float[Array, "n K"]
    noise: Float[Array, ""]
    curves: Curves

    def reconstruct(self, grid: int | Times | None = None) -> Curves:
        """Each curve as μ + Σₖ ξᵢₖ φₖ, also at times far from its own readings.

        Args:
            grid: An array of times, or a count of equally spaced times over the sample's range. By
                default, the times of `mean`. Times outside that range give NaN.

        Returns:
            Curves on one grid, with the sample's ids.
        """
        own = self.mean.sampling.times[:, : self.mean.values.shape[-1]]
        times = own if grid is None else as_grid(grid, self.mean, len(self.curves))[0]
        values, inside = _reconstruct(
            self.mean.values[0], self.components.values, self.scores, own[0], times[0]
        )
        if len(outside := flagged(~inside)):
            warn(
                f"The reconstruction is NaN at {listing(times.value[0, outside], 'time')} of "
                f"`grid`: the sample has readings only from {own.value[0, 0]:.10g} to "
                f"{own.value[0, -1]:.10g}."
            )
        sampling = unbroken_sampling(times, inside[None])
        return dataclasses.replace(
            self.curves, values=to_jax(values), sampling=sampling, on_grid=True, bandwidth=None
        )

    def to_frame(self, *, backend: str = "pandas") -> Frame:
        """A table of id, `score_1`, `score_2` and so on, for `"pandas"` or `"polars"`."""
        columns = {f"score_{k}": x for k, x in enumerate(np.asarray(self.scores).T, 1)}
        return long_frame(self.curves.labels, np.arange(len(self.curves)), columns, backend)

    def __repr__(self) -> str:
        return fields_text(self, "variances", "noise")


def fpca(curves: Curves, components: int | None = None) -> FPCA:
    """The mean, principal components and scores of curves, be they dense or sparse.

    Reading j of curve i is taken to be μ(tᵢⱼ) + Σₖ ξᵢₖ φₖ(tᵢⱼ) + εᵢⱼ, where the scores ξᵢₖ are
    uncorrelated with variances λₖ, and the noise ε is independent between readings. Scores are best
    linear predictions from each curve's own readings (Yao, Müller and Wang 2005), so even a curve
    of one reading has them. Sparse curves and fragments are pooled, and all smoothing is chosen
    from the data.

    Args:
        curves: The sample. A curve with no readings gets NaN scores.
        components: K. By default, as many as stand above the noise, and at least one. While
            tracing that number is unknown, so up to 32 are given, the surplus with zero variance.

    Returns:
        The decomposition, which can `reconstruct` each curve over the sample's range of times.

    Examples:
        >>> times = np.linspace(0, 1, 21)
        >>> slopes = np.array([[-1.0], [0.0], [1.0]])
        >>> result = fda.fpca(fda.Curves.from_grid(5 + slopes * times, times))
        >>> print(result.variances, result.reconstruct([0.5, 1.0]).values[2])
        [0.334] [5.5 6. ]
    """
    curves = as_curves(curves)
    count = None if components is None else as_count(components, "components", 1)
    sampling, values = curves.sampling, on_host(curves.rows().values)
    # A curve that gained a NaN in `with_values` is as good as empty.
    usable = sampling.present.any(1) & ~(sampling.present & (values != values)).any(1)
    enough = _check_sample(curves, usable)
    grid = dense_grid(curves)
    most = _check_count(count, usable, grid)
    dense = is_dense(sampling, grid)
    if surely(~dense):
        grid = Precise.linspace(*sample_range(sampling), max(sparse.GRID, count or 0))[0]

    size = count or min(MOST_COMPONENTS, most)
    found = decompose(padded_rows(curves), grid, dense, count=size, exact=count is not None)
    if not surely(enough):
        found = jax.tree.map(lambda x: where(enough, x, np.nan), found)
    if count is None and (variances := known(found.variances)) is not None:
        size = max(int(np.sum(variances > 0)), 1)
    scores = trim(trim(found.scores, len(curves)), size, axis=1)
    if len(empty := flagged(has_nan(scores))):
        warn(f"The scores are NaN for {curves.labels.name(empty)}: a curve needs a reading.")

    on_grid = unbroken_sampling(grid[None], np.ones((1, *grid.shape), bool))

    def functions(values: AnyArray, ids: np.ndarray) -> Curves:
        parts = {"labels": Labels.of(ids, len(ids)), "bandwidth": None, "whole": None}
        return dataclasses.replace(
            curves, values=to_jax(values), sampling=on_grid, on_grid=True, **parts
        )

    return FPCA(
        functions(found.mean[None], np.array(["mean"])),
        functions(trim(found.components, size), np.arange(1, size + 1)),
        *to_jax((trim(found.variances, size), scores, found.noise)),
        curves,
    )


def _check_sample(curves: Curves, usable: Bool[AnyArray, " n"]) -> Bool[AnyArray, ""]:
    """Whether the curves have a covariance to estimate. If they are known to have none, raise."""
    several, paired = usable.sum() > 1, (usable & (curves.sampling.span > 0)).any()
    if len(curves) < 2 or surely(~several):
        raise ValueError("`curves` must hold at least 2 curves that have readings.")
    if curves.values.shape[1] < 2 or surely(~paired):
        first, last = sample_range(curves.sampling)
        if surely(last - first == 0):
            raise ValueError("`curves` must have readings at 2 distinct times or more, not just 1.")
        raise ValueError(
            "No curve in `curves` has readings at 2 distinct times, so the variation between "
            "curves cannot be told from noise. Check that the ids group the readings as you mean."
        )
    return several & paired


def _check_count(count: int | None, usable: Bool[AnyArray, " n"], grid: Precise) -> int:
    """The most components that the sample can have, if `count` is no more."""
    curves, (times,) = len(usable) if known(usable) is None else int(usable.sum()), grid.shape
    most = min(curves - 1, times)
    if count is not None and count > most:
        cause = f"{curves} curves with readings" if most < times else f"a grid of {times} times"
        raise ValueError(f"`components` can be at most {most} for {cause}, but is {count}.")
    return most


@compiled
def _reconstruct(
    mean: Array, components: Array, scores: Array, grid: Precise, times: Precise
) -> tuple[Float[Array, "n T"], Bool[Array, " T"]]:
    """The curves at these times, and which of the times are in range."""
    lines, inside = locate(times, grid), jnp.abs(place(times, grid) - 0.5) <= 0.5 + 4 * epsilon()
    values = lines(mean)[None] + contract("nk,kt->nt", scores, lines(components))
    return jnp.where(inside[None], values, jnp.nan), inside
