"""Let a function see the whole batch that `vmap` would hide from it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap


def over_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of `(rows, n)` arrays take any leading axes, those of `vmap` included, as
    one.

    Keyword arguments are static. The result cannot be differentiated in reverse mode.
    """

    @functools.wraps(function)
    def call(*arrays: Any, **options: Any) -> Any:
        @custom_vmap
        def flattened(*arrays: Any) -> Any:
            batch = jax.tree.leaves(arrays)[0].shape[:-1]
            results = function(
                *jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), arrays), **options
            )
            return jax.tree.map(lambda x: x.reshape(*batch, x.shape[-1]), results)

        @flattened.def_vmap
        def with_another_axis(size: int, batched: list[Any], *arrays: Any) -> tuple[Any, Any]:
            results = flattened(
                *jax.tree.map(
                    lambda x, has: x if has else jnp.broadcast_to(x, (size, *x.shape)),
                    arrays,
                    tuple(batched),
                )
            )
            return results, jax.tree.map(lambda _: True, results)

        return flattened(*arrays)

    return call
