"""The local linear weights of eq. 17 of the exceedance paper, for only the curves in reach.

The curves are put in order of their first covariate and cut into blocks. A batch of queries skips
every block that lies outside all of its windows.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._data.sample import Sample
from .._math.arithmetic import contract
from .._math.kernels import Kernel
from .._math.least_squares import LocalLine
from .._runtime.arrays import AnyArray, Tree, on_cpu, take_rows
from .._runtime.chunks import in_blocks
from .._runtime.compiling import either
from .._runtime.primitives import count_true
from .._runtime.sizes import pad
from .frechet_fit import LinearSmoother

_BLOCK = 256
_TILE = 32
_SPARE = 3  # Curves beyond those that a band's quadratic needs, by which to judge its noise.


class _Blocks(NamedTuple):
    """The training curves in blocks, or one block of them."""

    x: Float[Array, "*blocks p b"]
    sample: Sample
    responses: Float[Array, "*blocks b m"]


class LocalLinear(LinearSmoother):
    bandwidth: Float[Array, "*p"]
    kernel: Kernel = eqx.field(static=True)
    curved: bool = eqx.field(static=True, default=False)
    """Whether each covariate's square is a regressor too."""

    def summarise(self, x: Array, sample: Sample, responses: Array) -> _Blocks:
        count, size = len(x), self._block_size(len(x))
        rows = x, sample.ordered_by(), responses
        if size < count:
            rows = take_rows(rows, jnp.argsort(x[:, 0]))
        total = count + -count % size
        rows = pad(rows[0], total), rows[1].padded(total), pad(rows[2], total, 0)
        x, sample, responses = jax.tree.map(lambda a: a.reshape(-1, size, *a.shape[1:]), rows)
        return _Blocks(x.swapaxes(1, 2), sample, responses)

    def average(self, summary: _Blocks, x: Array, in_sample: bool = False) -> Array:
        # Queries may be far apart, and the fewer are taken together, the more blocks they skip.
        tile = _TILE if len(summary.x) > 1 else len(x)
        fitted, enough, _ = in_blocks(functools.partial(self.local_average, summary), x, tile)
        return fitted if in_sample else jnp.where(enough[:, None], fitted, jnp.nan)

    def cost(self, count: int, levels: int) -> int:
        size = self._block_size(count)
        return max(size // 2, 4 * min(size, _BLOCK), levels)

    def visiting_order(self, x: AnyArray, count: int) -> AnyArray | None:
        return x[:, 0].argsort() if self._block_size(count) < count else None

    def local_average(
        self, blocks: _Blocks, x: Float[Array, "k p"], held_out: Sample | None = None
    ) -> tuple[Float[Array, "k m"], Bool[Array, " k"], Bool[Array, " k"]]:
        """The averages, whether each makes a prediction, and whether its every slope is identified.

        With `held_out`, each query is that row of the sample, and leaves out those it depends on.
        """
        count = x.shape[1]
        scale = jnp.broadcast_to(1 / self.bandwidth, count)
        skipped = _out_of_reach(blocks, x, scale)

        def summed(term: Callable[..., Tree], with_responses: bool = False) -> Tree:
            def of_block(block: _Blocks) -> Tree:
                offsets = [(block.x[None, j] - x[:, j, None]) * scale[j] for j in range(count)]
                weights = block.sample.weights[None]
                usable = weights > 0 if held_out is None else block.sample.may_predict(held_out)
                kernel = self.kernel.product(offsets, usable) * weights
                offsets += [offset**2 for offset in offsets] * self.curved
                return term(kernel, offsets, *[block.responses] * with_responses)

            return _sum_over(of_block, blocks, skipped)

        regressors = count * (1 + self.curved)
        line = LocalLine.fit(summed, [0] * regressors)

        def average(kernel: Array, offsets: list[Array], responses: Array) -> tuple[Array, Array]:
            farthest = functools.reduce(jnp.maximum, map(jnp.abs, offsets[:count]))
            inside = count_true((kernel > 0) & (farthest < self.kernel.core))
            return contract("kb,bm->km", line.weights(kernel, offsets), responses), inside

        fitted, inside = summed(average, with_responses=True)
        return fitted, line.unbiased & (inside > regressors + _SPARE * self.curved), line.identified

    def _block_size(self, count: int) -> int:
        """A kernel with no edge reaches every curve, and a GPU is quicker not to look."""
        return _BLOCK if count > 2 * _BLOCK and self.kernel.compact and on_cpu() else count


def _out_of_reach(blocks: _Blocks, x: Array, scale: Array) -> Bool[Array, " blocks"]:
    training, x, scale = jax.lax.stop_gradient((blocks.x, x, scale))
    below, above = (
        (end[:, None] - x[None]) * scale[None, None] for end in (training.max(-1), training.min(-1))
    )
    return ((below <= -1) | (above >= 1)).any(-1).all(-1)


def _sum_over(term: Callable[[_Blocks], Tree], blocks: _Blocks, skipped: Array) -> Tree:
    if len(skipped) == 1:
        return term(take_rows(blocks, 0))

    def add(total: Tree, index: Array) -> tuple[Tree, None]:
        def added() -> Tree:
            return jax.tree.map(jnp.add, total, term(take_rows(blocks, index)))

        return either(skipped[index], lambda: total, added), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: term(take_rows(blocks, 0))))
    return jax.lax.scan(add, zeros, jnp.arange(len(skipped)))[0]
