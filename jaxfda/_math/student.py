"""Student's t distribution, for any positive degrees of freedom ν.

In terms of w = (ν log(1 + t²/ν))^½ its density is nearly normal, so a few Gauss–Legendre nodes give
its tails to working precision. JAX's incomplete beta function has no derivative in ν, and loses
digits in float32 when ν is large.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._runtime.arrays import as_working
from .arithmetic import ratio, root

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)


def two_sided_tail(t: Float[Array, "..."], degrees: Float[Array, "..."]) -> Float[Array, "..."]:
    """The chance of a value further from zero than t."""
    w = root(degrees * jnp.log1p(jnp.minimum(jnp.abs(t), 1e15) ** 2 / degrees))
    return jnp.exp(-(w**2) / 2) * _beyond(w, degrees) / _beyond(jnp.zeros_like(w), degrees)


def critical_value(tail: Float[Array, "..."], degrees: Float[Array, "..."]) -> Float[Array, "..."]:
    """The t whose `two_sided_tail` is `tail`, by Newton's method."""
    tail, degrees = jnp.broadcast_arrays(tail, degrees)
    target = jnp.log(tail * _beyond(jnp.zeros_like(tail), degrees))

    def improve(_: Array, w: Array) -> Array:
        rest = _beyond(w, degrees)
        return w + (jnp.log(rest) - w**2 / 2 - target) * rest / _excess(w, degrees)

    w = jax.lax.fori_loop(0, 6, improve, root(-2 * jnp.log(tail)))
    return root(degrees * jnp.expm1(w**2 / degrees))


def normal_tail(z: Float[Array, "..."]) -> Float[Array, "..."]:
    """`two_sided_tail` for infinite degrees of freedom."""
    return jax.lax.erfc(z / 2**0.5)


def _excess(w: Array, degrees: Array) -> Array:
    """The density of w over exp(−w²/2), up to a constant."""
    square = w**2 / degrees
    return jnp.sqrt(ratio(square, -jnp.expm1(-square), 1.0))


def _beyond(w: Array, degrees: Array) -> Array:
    """The integral of that density from w on, over exp(−w²/2)."""
    nodes, weights = (
        jnp.asarray(as_working(x / 2)).reshape(-1, *[1] * w.ndim) for x in (_NODES + 1, _WEIGHTS)
    )
    reach, degrees = 64 / (jnp.sqrt(w**2 + 64) + w), jnp.broadcast_to(degrees, w.shape)
    step = nodes * reach[None]
    density = jnp.exp(-step * (w[None] + step / 2)) * _excess(w[None] + step, degrees[None])
    return reach * jnp.sum(weights * density, 0)
