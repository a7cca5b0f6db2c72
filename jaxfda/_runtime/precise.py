"""Numbers whose differences keep full accuracy in float32.

Unix times, calendar years and map coordinates have large offsets. Removing one origin is not enough
when a record spans a year of five-minute readings, so a concrete float64 is kept as three float32
parts that sum to it exactly, and differences are taken part by part.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .arrays import AnyArray, as_working, float_type, is_concrete, on_host, take
from .primitives import at


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Precise:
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

    @staticmethod
    def linspace(first: "Precise", last: "Precise", count: int) -> "Precise":
        """A row of `count` equal steps for each of a column of ends, `(n, 1)`."""
        if is_concrete((first, last)):
            return Precise.of(np.linspace(first.value[:, 0], last.value[:, 0], count, axis=1))
        # Counting from the nearer end makes both ends exact.
        share, span = np.linspace(0, 1, count)[None], last - first
        halves = (first + share * span).parts, (last + (share - 1) * span).parts
        return Precise(tuple(jnp.where(share < 0.5, a, b) for a, b in zip(*halves, strict=True)))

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
        return self.map(lambda part: take(part, index))

    def at(self, index: Array) -> "Precise":
        """Entries along the last axis, with indices clipped into range."""
        return self.map(lambda part: at(part, index))

    def __sub__(self, other: "Precise") -> AnyArray:
        pairs = itertools.zip_longest(self.parts, other.parts, fillvalue=0)
        return functools.reduce(operator.add, (on_host(a) - on_host(b) for a, b in pairs))

    def offsets(self, rows: AnyArray) -> AnyArray:
        """How far each row of a table is from this point, in the working precision."""
        if is_concrete((rows, self)):
            return as_working(np.asarray(rows) - self.value)
        return Precise.of(rows) - self[None]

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
