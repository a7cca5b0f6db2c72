"""Numbers whose differences keep full accuracy in float32.

Unix times, calendar years and map coordinates have large offsets. Removing one origin is not enough
when a record spans a year of five-minute readings, so a concrete float64 is kept as three float32
parts that sum to it exactly, and differences are taken part by part.
"""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import AnyArray, epsilon, float_type, is_concrete
from .checks import flagged
from .records import Record


class Precise(Record):
    """An array held as a sum of parts, largest first."""

    parts: tuple[AnyArray, ...]

    @staticmethod
    def of(array: AnyArray) -> "Precise":
        dtype = float_type()
        if not is_concrete(array):
            if dtype == np.float32 and jnp.issubdtype(array.dtype, jnp.integer):
                low = array % 256  # The rest of a 32-bit integer then fits a float32 exactly.
                return Precise(((array - low).astype(dtype), low.astype(dtype)))
            return Precise((array.astype(dtype),))
        rest = np.array(array, np.float64)
        if dtype == np.float64:
            return Precise((rest,))
        parts = []
        for _ in range(3):
            parts.append(rest.astype(dtype))
            rest -= parts[-1]
        return Precise(tuple(parts))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts[0].shape

    @property
    def value(self) -> AnyArray:
        """Float64 when concrete, and the working precision when traced."""
        parts = [np.asarray(p, np.float64) for p in self.parts] if is_concrete(self) else self.parts
        return functools.reduce(operator.add, parts)

    def map(self, function: Callable[[AnyArray], AnyArray]) -> "Precise":
        return Precise(tuple(map(function, self.parts)))

    def __getitem__(self, index: Any) -> "Precise":
        return self.map(lambda part: part[index])

    def __sub__(self, other: "Precise") -> AnyArray:
        pairs = itertools.zip_longest(self.parts, other.parts, fillvalue=0)
        return functools.reduce(operator.add, (a - b for a, b in pairs))

    def __add__(self, offset: AnyArray) -> "Precise":
        """Add a working-precision offset, keeping what rounds away (Knuth's two-sum)."""
        high, *lower = self.parts
        total = jax.lax.optimization_barrier(high + offset)
        if not lower:
            return Precise((total,))
        absorbed = total - high
        lost = (high - (total - absorbed)) + (offset - absorbed)
        return Precise(
            (total, *(jnp.broadcast_to(p, total.shape) for p in (lower[0] + lost, *lower[1:])))
        )


def check_resolved(rows: AnyArray, name: str, describe: Callable[[np.ndarray], str]) -> None:
    """Refuse rows of values that rounding to the working precision would visibly change."""
    if not isinstance(rows, np.ndarray) or rows.dtype.itemsize <= float_type().itemsize:
        return
    # A few entries of each row show whether it is narrow enough to need a closer look.
    low, high = _inner_range(rows[:, :: max(rows.shape[1] // 8, 1)])
    narrow = flagged(~(high - low > 500 * epsilon() * np.abs(high)) & (high != 0))
    if not len(narrow):
        return
    spreads = high - low
    low, high = _inner_range(rows[narrow])
    spreads[narrow] = high - low
    bulk = (rows[narrow] >= low[:, None]) & (rows[narrow] <= high[:, None])
    with np.errstate(over="ignore", invalid="ignore"):
        lost = np.where(bulk, np.abs(rows[narrow].astype(float_type()) - rows[narrow]), 0).max(1)
    # A curve that barely moves among others that do is, to all purposes, constant.
    scale = np.fmax(high - low, np.median(np.nan_to_num(spreads)))
    blurred = (lost > 1e-3 * scale) & (lost < np.inf) & (high - low > 1e-12 * np.abs(high))
    if len(culprits := flagged(blurred)):
        first = culprits[0]
        raise ValueError(
            f"`{name}` varies by only {high[first] - low[first]:.3g} around {high[first]:.6g} in "
            f"{describe(narrow[culprits])}, which float32 cannot resolve. Subtract the offset, or "
            "enable `jax_enable_x64`."
        )


def _inner_range(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's least and greatest number, but for one at each end if there are plenty."""
    ordered, count = np.sort(rows, 1), (rows == rows).sum(1)
    tail, index = (count >= 8) * 1, np.arange(len(rows))
    return ordered[index, tail], ordered[index, count - 1 - tail]
