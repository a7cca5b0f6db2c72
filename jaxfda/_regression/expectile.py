"""The sample expectile."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks.arguments import as_numbers, as_weights
from .._checks.messages import flagged, refuse, warn
from .._checks.types import Numbers
from .._data.pairing import labels_of, with_rows_of
from .._runtime.arrays import as_working, to_jax
from .._runtime.chunks import in_blocks
from .._runtime.compiling import compiled
from .._runtime.sizes import pad, padded_length
from .losses import Level
from .newton import fit_expectile
from .problem import Problem

_AT_ONCE = 2**18  # Values times levels.


def expectile(
    y: Numbers, level: Numbers, *, weights: Numbers | None = None
) -> Float[Array, "*levels"]:
    """The number e that minimises Σ wᵢ `expectile_loss`(yᵢ − e, level). Level 0.5 gives the mean.

    Args:
        y: A sample, `(n,)`. NaN is an absent value.
        level: A number strictly between 0 and 1, or several.
        weights: Non-negative weights, one for each value.

    Returns:
        An expectile for each level.

    Examples:
        >>> print(fda.expectile([0.0, 10.0], [0.5, 0.9]))
        [5. 9.]
    """
    values = as_numbers(y, "y")
    if values.ndim != 1 or values.size == 0:
        raise ValueError(
            f"`y` must have shape (n,), not {values.shape}. For many samples use `jax.vmap`."
        )
    values = refuse(values, (abs(values) == np.inf).any(), lambda _: "`y` must be finite or NaN.")
    shares = as_weights(
        with_rows_of(weights, labels_of(y, len(values)), "weights"), len(values), "value"
    )
    size = padded_length(values, 0)
    result = _expectile(pad(as_working(values), size, 0), pad(shares, size, 0), Level.of(level))
    if len(flagged(result != result)):
        warn("The expectile is NaN: `y` has no value with any weight.")
    return to_jax(result)


@compiled
def _expectile(y: Array, weights: Array, levels: Level) -> Array:
    weights = jnp.where(jnp.isnan(y), 0, weights)
    problem = Problem.of_constant(jnp.nan_to_num(y), weights)
    solve = jax.vmap(lambda level: fit_expectile(problem, level, None)[0])
    values = in_blocks(solve, jax.tree.map(jnp.ravel, levels), max(_AT_ONCE // len(y), 1))
    valid = (weights.sum() > 0) & (levels.above > 0)
    return jnp.where(valid, values.reshape(valid.shape), jnp.nan)
