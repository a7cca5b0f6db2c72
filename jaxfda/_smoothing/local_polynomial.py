"""Eq. 12 of the exceedance paper, computed exactly from only the readings inside each window.

The fit at t is Σⱼ Kⱼ c′zⱼ yⱼ, where zⱼ holds the powers of tⱼ, and c solves the normal equations
(Σⱼ Kⱼ zⱼzⱼ′) c = z(t). One pass over the window sums those moments, and a second the fit.

Targets are cut into tiles, and all tiles step through their own readings together, a block at a
time. For curves that share their times, a step is a matrix product.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._checks.arguments import as_count
from .._data.sampling import Sampling
from .._math.arithmetic import contract
from .._math.kernels import Kernel, as_kernel
from .._math.least_squares import solve_normal
from .._math.ordering import bisect
from .._runtime.arrays import epsilon, on_cpu
from .._runtime.chunks import in_blocks, power_of_two
from .._runtime.derivatives import differentiable, dynamic_sum, transposable_sum
from .._runtime.precise import Precise
from .._runtime.sizes import pad
from .windows import Windows

_SHORT_BLOCK = 8


class LocalPolynomial(NamedTuple):
    kernel: Kernel
    degree: int
    leave_out: int | None = None
    """For cross-validation, how many readings to omit on each side of a target's own."""
    reversible: bool = True
    """Whether reverse mode may be needed. Allowing for it takes longer to trace."""

    @staticmethod
    def of(kernel: str, degree: int, leave_out: int | None = None) -> "LocalPolynomial":
        leave_out = None if leave_out is None else as_count(leave_out, "leave_out")
        return LocalPolynomial(as_kernel(kernel), as_count(degree, "degree", 0, 3), leave_out)


def local_polynomial(
    values: Float[Array, "rows N"],
    sampling: Sampling,
    windows: Windows,
    bandwidth: Float[Array, ""],
    method: LocalPolynomial,
    present: Bool[Array, "rows N"] | None = None,
) -> Float[Array, "rows G"]:
    """Fit rows of finite values that share one curve's sampling. Unwanted targets get zero.

    With `present`, each row has only those of the readings, and must be zero at the others.
    """
    sampling, windows, present = jax.lax.stop_gradient((sampling, windows, present))

    def at_targets(windows: Windows) -> Float[Array, "G rows"]:
        fit, constants = functools.partial(_fit, method=method), (sampling, windows, present)
        if method.reversible:
            return differentiable(fit)(bandwidth, values, constants).T
        return fit(bandwidth, values, constants, False).T

    # A lone curve is fitted a part at a time if it is too long for the cache; and for
    # cross-validation, whose windows beside a gap may be far wider than the rest. Reverse mode pays
    # for the whole curve at each part, so they must be few.
    count = power_of_two(len(windows.wanted))
    part = 2**13 if method.leave_out is None else min(max(count // 16, 128), 2**13)
    alone = len(values) == 1 and on_cpu()
    return in_blocks(at_targets, windows, max(part, count // 128) if alone else count).T


def _fit(
    bandwidth: Array,
    values: Array,
    constants: tuple,
    transposable: bool,
    *,
    method: LocalPolynomial,
) -> Float[Array, "rows G"]:
    sampling, windows, present = constants
    alone, powers = len(values) == 1 and present is None, range(method.degree + 1)
    band = _Band.of(sampling, windows, bandwidth, method.kernel, alone)

    def products(rows: Array, step: Array, terms: Array) -> Float[Array, "tiles rows tile"]:
        return contract("trb,tbg->trg", band.block(rows, step), terms)

    def moments(step: Array) -> list[Array]:
        weight, time = band.weights(step)
        terms = (weight * time**k for k in range(2 * method.degree + 1))
        if present is None:
            return [_block_sum(x, weight) for x in terms]
        return [products(present * 1.0, step, x) for x in terms]

    sums, target = dynamic_sum(moments, band.steps), (band.windows.offset / band.unit)[:, None]
    gram = [[sums[i + j] for j in powers] for i in powers]
    coefficients = solve_normal(gram, [target**i for i in powers])[0]

    def fitted(step: Array, values: Array) -> Array:
        weight, time = band.weights(step)
        if present is not None:  # Each row has its own coefficients.
            return sum(coefficients[i] * products(values, step, weight * time**i) for i in powers)  # pyright: ignore[reportReturnType]
        hat = weight * sum(coefficients[i] * time**i for i in powers)
        if alone and not transposable:
            return _block_sum(hat * band.block(values[0], step)[..., None], weight)
        return products(values, step, hat)

    if transposable:
        tiles = transposable_sum(fitted, band.steps, values)
    else:
        tiles = dynamic_sum(lambda step: fitted(step, values), band.steps)
    return tiles.swapaxes(0, 1).reshape(len(values), -1)[:, : len(windows.wanted)]


def _block_sum(terms: Float[Array, "tiles block tile"], weight: Array) -> Array:
    """The sum over a block. Written out with selections, XLA makes it one vectorised loop."""
    if terms.shape[1] > _SHORT_BLOCK:
        return jnp.where(weight > 0, terms, 0).sum(1, keepdims=True)
    total = jnp.zeros(())
    for term, counts in zip(
        *(jnp.split(x, x.shape[1], 1) for x in (terms, weight > 0)), strict=True
    ):
        total = jnp.where(counts, total + term, total)
    return total


class _Band(NamedTuple):
    """The pairs of a target and a reading that may have any weight."""

    sampling: Sampling
    kernel: Kernel
    windows: Windows
    """In tiles."""
    width: Float[Array, "tiles tile"]
    """The bandwidth, widened where it holds too few readings."""
    unit: Float[Array, "tiles tile"]
    first: Int[Array, " tiles"]
    """The first reading that each tile can reach."""
    steps: Int[Array, ""]
    size: int

    @staticmethod
    def of(
        sampling: Sampling, windows: Windows, bandwidth: Array, kernel: Kernel, alone: bool
    ) -> "_Band":
        # Matrix products want large tiles; a lone curve wants small ones, which waste fewer pairs.
        tile, size = (16, _SHORT_BLOCK if on_cpu() else 32) if alone else (64, 128)
        size, total = min(size, sampling.length), -(-len(windows.wanted) // tile) * tile
        windows = windows._replace(wanted=pad(windows.wanted, total, False))
        windows = jax.tree.map(lambda x: pad(x, total).reshape(-1, tile), windows)
        narrow = windows.too_narrow(bandwidth, kernel)
        width = jnp.where(narrow, windows.widened / kernel.core, bandwidth)
        fixed = jax.lax.stop_gradient(width)
        first, stop = _readings_in_reach(sampling, windows, kernel.reach * fixed)
        unit = jnp.minimum(fixed, jnp.where(sampling.span > 0, sampling.span, 1))
        steps = -(-jnp.max(stop - first) // size)
        return _Band(sampling, kernel, windows, width, unit, first, steps, size)

    def block(self, array: Array, step: Array) -> Float[Array, "tiles ... block"]:
        """Each tile's block of readings at a step. One that would run off the end is moved back."""
        cut = functools.partial(jax.lax.dynamic_slice_in_dim, array, slice_size=self.size, axis=-1)
        return jax.vmap(cut)(self.first + step * self.size)

    def weights(self, step: Array) -> tuple[Array, Array]:
        """K((tⱼ − t)/h) and a scaled tⱼ, each `(tiles, block, tile)`.

        Times count from the reading nearest to t, which has the most weight, so sums do not cancel.
        """
        windows, start = self.windows, (self.first + step * self.size)[:, None]
        index = jnp.minimum(start, self.sampling.length - self.size) + np.arange(self.size)[None]
        # An absent reading, or one that the last step counted, is moved out of every window.
        counts = self.block(self.sampling.present, step) & (index >= start)
        high, *low = (self.block(part, step) for part in self.sampling.times.parts)
        times = Precise((jnp.where(counts, high, jnp.inf), *low))
        time = times[..., None] - windows.centre[:, None]
        offset, scale = windows.offset[:, None], 1 / self.width[:, None]
        inside = (jnp.abs(time - offset) * scale < self.kernel.reach) & windows.wanted[:, None]
        if windows.skipped is not None:
            first, stop = (end[:, None] for end in windows.skipped)
            inside &= (index[..., None] < first) | (index[..., None] >= stop)
        time = jnp.where(inside, time, 0)
        weight = jnp.where(inside, self.kernel.profile((time - offset) * scale), 0)
        return weight, time * (1 / self.unit[:, None])


def _readings_in_reach(sampling: Sampling, windows: Windows, reach: Array) -> Int[Array, "2 tiles"]:
    """The range of readings that each tile of targets can see."""
    anchor = windows.centre[jnp.arange(len(reach)), jnp.argmax(windows.wanted, -1)]
    target = (windows.centre - anchor[:, None]) + windows.offset
    reach += 4 * epsilon() * jnp.abs(target)
    low = jnp.min(jnp.where(windows.wanted, target - reach, jnp.inf), -1)
    ends = jnp.stack([low, jnp.max(jnp.where(windows.wanted, target + reach, -jnp.inf), -1)])
    return bisect(
        lambda k: sampling.times.at(k) - anchor[None] <= ends, sampling.length, ends.shape
    )
