"""Exact local polynomial regression that visits only the readings inside each window.

Targets are cut into tiles, and all tiles step through their own readings together, a block at a
time. A first pass sums the kernel's moments, and a second applies the weights that they imply.
Curves that share their times share those weights, and the second pass is then a matrix product.
If their holes differ they still share the kernel, and both passes are matrix products.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._numerics.arrays import epsilon, on_cpu
from .._numerics.chunks import map_chunks
from .._numerics.dynamic import differentiable, dynamic_sum, transposable_sum
from .._numerics.kernels import Kernel
from .._numerics.linear import contract, solve_normal
from .._numerics.ordering import at, bisect
from .._numerics.padding import pad
from .._numerics.precise import Precise
from .._numerics.staging import settled
from .sampling import Sampling
from .windows import Windows

# A reading must be this far inside a window to count, or its weight would be mostly rounding.
_INSIDE = 1 - 1e-4
_SHORT_BLOCK = 8


class Method(NamedTuple):
    kernel: Kernel
    degree: int
    leave_out: int | None = None


def too_narrow(windows: Windows, bandwidth: Array, kernel: Kernel) -> Bool[Array, " G"]:
    return windows.needed >= _INSIDE * kernel.core * bandwidth


def fit(
    values: Float[Array, "rows N"],
    sampling: Sampling,
    windows: Windows,
    bandwidth: Float[Array, ""],
    method: Method,
    present: Bool[Array, "rows N"] | None = None,
) -> Float[Array, "rows G"]:
    """Fit rows of finite values that share one curve's sampling. Unwanted targets get zero.

    With `present`, each row has only those of the readings, and must be zero at the others.
    """
    sampling, windows, present = jax.lax.stop_gradient((sampling, windows, present))
    shared = bandwidth, values, sampling, present
    if len(values) > 1:
        return _at_targets(windows, *shared, method=method).T
    # A very long curve is fitted a stretch at a time, to stay in the cache. Reverse mode pays for
    # the whole curve at each stretch, so they must be few.
    cost = min(2**24 // len(windows.wanted), 16)
    return map_chunks(_at_targets, windows, *shared, cost=cost, method=method).T


def _at_targets(
    windows: Windows,
    bandwidth: Array,
    values: Array,
    sampling: Sampling,
    present: Array | None,
    *,
    method: Method,
) -> Float[Array, "G rows"]:
    constants = sampling, windows, present
    return differentiable(functools.partial(_fit, method=method))(bandwidth, values, constants).T


def _fit(
    bandwidth: Array, values: Array, constants: tuple, transposable: bool, *, method: Method
) -> Array:
    sampling, windows, present = constants
    kernel, degree = method.kernel, method.degree
    rows, length = values.shape
    count = len(windows.wanted)
    # Matrix products want large tiles; a lone curve wants small ones, which waste fewer pairs.
    tile, block = (
        (16, _SHORT_BLOCK if on_cpu() else 32) if rows == 1 and present is None else (64, 128)
    )
    block, total = min(block, length), count + -count % tile
    windows = windows._replace(wanted=pad(windows.wanted, total, False))
    windows = jax.tree.map(lambda x: pad(x, total).reshape(-1, tile), windows)
    width = jnp.where(
        too_narrow(windows, bandwidth, kernel), windows.widened / kernel.core, bandwidth
    )
    first, stop = _readings_in_reach(sampling, windows, kernel.reach * width)
    steps = -(-jnp.max(stop - first) // block)
    # Powers are taken about the nearest reading, which has the most weight, so sums do not cancel.
    unit = jnp.minimum(jax.lax.stop_gradient(width), jnp.where(sampling.span > 0, sampling.span, 1))

    width, unit, reach, windows = settled(
        (width, unit, jnp.where(windows.wanted, kernel.reach, 0), windows)
    )

    def blocks(array: Array, step: Array) -> Array:
        cut = functools.partial(jax.lax.dynamic_slice_in_dim, array, slice_size=block, axis=-1)
        return jax.vmap(cut)(first + step * block)

    def pairs(step: Array) -> tuple[Array, Array]:
        """Kernel weights and scaled times, `(tiles, block, tile)`."""
        # A block that would run off the end is moved back, and must not count its overlap again.
        start = (first + step * block)[:, None]
        index = jnp.minimum(start, length - block) + jnp.arange(block, dtype=jnp.int32)[None]
        times = sampling.times.map(lambda part: blocks(part, step))
        # A reading that does not count is moved out of every window's reach.
        fresh = blocks(sampling.present, step) & (index >= start)
        times = settled(Precise((jnp.where(fresh, times.parts[0], jnp.inf), *times.parts[1:])))
        elapsed = times[..., None] - windows.centre[:, None]
        if windows.skipped is not None:
            low, high = (end[:, None] for end in windows.skipped)
            elapsed = jnp.where(
                (index[..., None] < low) | (index[..., None] >= high), elapsed, jnp.inf
            )
        usable = jnp.abs(elapsed - windows.offset[:, None]) * (1 / width)[:, None] < reach[:, None]
        elapsed = jnp.where(usable, elapsed, 0)
        weight = kernel.profile((elapsed - windows.offset[:, None]) * (1 / width)[:, None])
        return jnp.where(usable, weight, 0), elapsed * (1 / unit)[:, None]

    def moments(step: Array) -> list[Array]:
        weight, time = pairs(step)
        if present is not None:
            held = blocks(jnp.where(present, 1.0, 0.0), step)
            return [contract("trs,tsg->trg", held, weight * time**k) for k in range(2 * degree + 1)]
        return [_total(weight * time**power, weight) for power in range(2 * degree + 1)]

    sums = dynamic_sum(moments, steps)
    powers = range(degree + 1)
    target = windows.offset / unit if present is None else (windows.offset / unit)[:, None]
    coefficients, _ = solve_normal(
        [[sums[i + j] for j in powers] for i in powers], [target**i for i in powers]
    )

    coefficients = settled(coefficients)

    def weighted(step: Array, values: Array) -> Array:
        weight, time = pairs(step)
        if present is not None:
            held = blocks(values, step)
            terms = (contract("trs,tsg->trg", held, weight * time**i) for i in powers)
            return functools.reduce(jnp.add, map(jnp.multiply, coefficients, terms))
        hat = weight * sum(coefficients[i][:, None] * time**i for i in powers)
        if rows == 1 and not transposable:
            return _total(hat * blocks(values, step)[:, 0, :, None], weight)[:, None]
        return contract("trs,tsg->trg", blocks(values, step), hat)

    if transposable:
        fitted = transposable_sum(weighted, steps, values)
    else:
        fitted = dynamic_sum(lambda step: weighted(step, values), steps)
    return fitted.swapaxes(0, 1).reshape(rows, total)[:, :count]


def _total(terms: Float[Array, "tiles block tile"], weight: Array) -> Float[Array, "tiles tile"]:
    """The sum over a block. The selections keep XLA from handing it to a slower routine."""
    if terms.shape[1] > _SHORT_BLOCK:
        return jnp.where(weight > 0, terms, 0).sum(1)
    total = jnp.zeros(())
    for reading in range(terms.shape[1]):  # Written out, it takes one loop and stores no term.
        total = jnp.where(weight[:, reading] > 0, total + terms[:, reading], total)
    return total


def _readings_in_reach(sampling: Sampling, windows: Windows, reach: Array) -> tuple[Array, Array]:
    """The range of readings that each tile of targets can see."""
    tiles = jnp.arange(len(reach))
    anchor = windows.centre[tiles, jnp.argmax(windows.wanted, -1)]
    target = (windows.centre - anchor[:, None]) + windows.offset
    reach = jax.lax.stop_gradient(reach) + 4 * epsilon() * jnp.abs(target)
    ends = jnp.stack(
        [
            jnp.min(jnp.where(windows.wanted, target - reach, jnp.inf), -1),
            jnp.max(jnp.where(windows.wanted, target + reach, -jnp.inf), -1),
        ]
    )

    def before(index: Array) -> Array:
        return sampling.times.map(lambda part: at(part, index)) - anchor[None] <= ends

    first, stop = bisect(before, len(sampling.present), ends.shape)
    return first, stop
