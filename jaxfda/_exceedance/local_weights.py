"""Local linear averages of the training curves, which visit only the curves in reach.

The curves are put in order of their first covariate and cut into blocks. A batch of queries skips
every block that lies outside all of its windows.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._numerics.arrays import AnyArray, epsilon, numpy_for, on_cpu, own
from .._numerics.chunks import in_blocks
from .._numerics.dynamic import dynamic_sum
from .._numerics.kernels import Kernel
from .._numerics.linear import contract, ratio, solve_normal
from .._numerics.reductions import masked_sum, tally
from .._numerics.staging import everywhere, settled
from .fit import Smoother
from .sample import Sample

_BLOCK = 256
_TILE = 32


class Training(NamedTuple):
    """The training curves in blocks, or one block of them."""

    x: Float[Array, "*blocks p b"]
    weights: Float[Array, "*blocks b"]
    groups: Int[Array, "*blocks b"]
    responses: Float[Array, "*blocks b m"]


class LocalLinear(Smoother):
    bandwidth: Float[Array, "*p"]
    order: Int[AnyArray, " n"]
    groups: Int[AnyArray, " n"]
    kernel: Kernel = eqx.field(static=True)

    @staticmethod
    def of(sample: Sample, bandwidth: Array, kernel: Kernel) -> "LocalLinear":
        return LocalLinear(bandwidth, _order(sample.x), sample.groups, kernel)

    def prepare(self, x: Array, weights: Array, responses: Array) -> Training:
        size = self._block_size()
        index = jnp.pad(self.order, (0, -len(x) % size), "edge").reshape(-1, size)
        real = jnp.arange(index.size).reshape(index.shape) < len(x)
        x, weights, groups, responses = (
            jnp.take(rows, index, 0, mode="clip") for rows in (x, weights, self.groups, responses)
        )
        return Training(x.swapaxes(1, 2), jnp.where(real, weights, 0), groups, responses)

    def apply(self, prepared: Training, x: Array, in_sample: bool = False) -> Array:
        # Queries may be far apart, and the fewer are taken together, the more blocks they skip.
        tile = _TILE if len(prepared.x) > 1 else len(x)
        fitted, enough, _ = in_blocks(functools.partial(_average, self, prepared), x, tile)
        return fitted if in_sample else jnp.where(enough[:, None], fitted, jnp.nan)

    def cost(self, sample: Sample) -> int:
        size = self._block_size()
        return max(size // 2, 4 * min(size, _BLOCK), len(sample.space.levels))

    def visiting_order(self, x: AnyArray) -> AnyArray | None:
        return _order(x) if self._block_size() < len(self.order) else None

    def average(
        self,
        training: Training,
        x: Array,
        held_out: Int[Array, " k"] | None = None,
        *,
        reversible: bool = False,
    ) -> tuple[Float[Array, "k m"], Bool[Array, " k"], Bool[Array, " k"]]:
        """The responses averaged with the weights of eq. 17, each query leaving out its group if
        one is given; whether that makes a prediction; and whether every slope was identified.

        Reverse mode needs it to be `reversible`, which is slower.
        """
        count = x.shape[1]
        scale = jnp.broadcast_to(1 / self.bandwidth, count)
        summed = functools.partial(
            _sum_over, training, _out_of_reach(training, x, scale), reversible
        )

        def pairs(block: Training) -> tuple[Array, list[Array], Array]:
            distances = [(block.x[None, j] - x[:, j, None]) * scale[j] for j in range(count)]
            usable = block.weights[None] > 0
            if held_out is not None:
                usable = usable & (block.groups[None] != held_out[:, None])
            return self.kernel.product(distances, usable) * block.weights[None], distances, usable

        def totals(block: Training) -> tuple[Array, list[Array], Array]:
            kernel, distances, usable = pairs(block)
            farthest = functools.reduce(jnp.maximum, map(jnp.abs, distances))
            inside = tally(usable & (farthest < self.kernel.core))
            return kernel.sum(-1), [masked_sum(kernel > 0, kernel * d) for d in distances], inside

        total, moments, inside = summed(totals)
        unit = ratio(1, total)
        means = [moment * unit for moment in moments]

        def centred(block: Training) -> tuple[Array, list[Array]]:
            kernel, distances, _ = pairs(block)
            return kernel, [d - mean[:, None] for d, mean in zip(distances, means, strict=True)]

        def products(block: Training) -> list[list[Array]]:
            kernel, columns = centred(block)
            return [
                [masked_sum(kernel > 0, kernel * a * b) * unit for b in columns[: i + 1]]
                for i, a in enumerate(columns)
            ]

        gram = summed(products)
        tilt, kept = solve_normal(
            gram, [-mean for mean in means], [(100 * epsilon() * mean) ** 2 for mean in means]
        )

        def weighted(block: Training) -> Array:
            kernel, columns = centred(block)
            line = 1 + sum(t[:, None] * d for t, d in zip(tilt, columns, strict=True))
            return contract("kb,bm->km", kernel * unit[:, None] * line, block.responses)

        # A slope that was dropped does no harm if the weights still centre on the query.
        lean = [
            means[i] + sum(gram[max(i, j)][min(i, j)] * tilt[j] for j in range(count))
            for i in range(count)
        ]
        identified = jnp.stack(kept)
        centres = jnp.all(identified | (jnp.abs(jnp.stack(lean)) < 1e-4), 0)
        return summed(weighted), centres & (inside > count), identified.all(0)

    def _block_size(self) -> int:
        """A kernel with no edge reaches every curve, and a GPU is quicker not to look."""
        count = len(self.order)
        return _BLOCK if count > 2 * _BLOCK and self.kernel.compact and on_cpu() else count


@eqx.filter_custom_jvp
def _average(smoother: LocalLinear, training: Training, x: Array) -> tuple[Array, ...]:
    return smoother.average(training, x)


@_average.def_jvp
def _average_tangent(primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    return eqx.filter_jvp(LocalLinear.average, primals, tangents, reversible=True)


def _order(x: Float[AnyArray, "n p"]) -> Int[AnyArray, " n"]:
    xp = numpy_for(x)
    return own(xp.argsort(xp.asarray(x)[:, 0]))


def _out_of_reach(training: Training, x: Array, scale: Array) -> Bool[Array, " blocks"]:
    known, x, scale = jax.lax.stop_gradient((training.x, x, scale))
    below, above = (
        (end[:, None] - x[None]) * scale[None, None] for end in (known.max(-1), known.min(-1))
    )
    return ((below <= -1) | (above >= 1)).any(-1).all(-1)


def _sum_over(
    blocks: Training, skipped: Array, reversible: bool, term: Callable[[Training], PyTree]
) -> PyTree:
    def of_block(index: Any) -> PyTree:
        block = jax.tree.map(lambda leaf: leaf[index], blocks)
        # Fused into the pairs' loops, a slice would keep them from vectorising.
        return term(settled(block))

    if len(skipped) == 1:
        return of_block(0)
    if not reversible:
        index = jnp.arange(len(skipped), dtype=jnp.int32)
        first = -eqxi.unvmap_max(-jnp.where(skipped, len(skipped), index).min())
        return dynamic_sum(
            lambda step: of_block(first + step), jnp.where(skipped, 0, index + 1).max() - first
        )

    def add(total: PyTree, item: tuple[Training, Array]) -> tuple[PyTree, None]:
        block, skip = item
        added = jax.lax.cond(
            everywhere(skip), lambda: total, lambda: jax.tree.map(jnp.add, total, term(block))
        )
        return added, None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_block, jnp.int32(0)))
    return jax.lax.scan(add, zeros, (blocks, skipped))[0]
