"""Smoothing kernels, by name. They are not normalised, since every use divides by their sum."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._runtime.arrays import epsilon
from .arithmetic import root


class Kernel(NamedTuple):
    profile: Callable[[Array], Array]
    """The weight at a distance in bandwidths, inside the support."""
    deviation: float
    """The standard deviation, by which bandwidths of different kernels compare."""
    compact: bool = True

    @property
    def core(self) -> float:
        """The distance, in bandwidths, within which a point counts as being in the window."""
        return 1.0 if self.compact else 4.0

    @property
    def reach(self) -> float:
        """The distance beyond which weights vanish to rounding, beside any in the core."""
        return 1.0 if self.compact else 7.5 if epsilon() > 1e-10 else 10.0

    def __reduce__(self) -> tuple:
        return as_kernel, (next(name for name, kernel in _KERNELS.items() if kernel is self),)

    def __call__(self, distance: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        if not self.compact:
            return self.profile(distance)
        inside = jnp.abs(distance) < 1
        return jnp.where(inside, self.profile(jnp.where(inside, distance, 0)), 0)

    def of_square(self, squared: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """The weight at a squared distance. The default kernel needs no root for it."""
        if self is _KERNELS["epanechnikov"]:
            return jnp.where(squared < 1, 1 - squared, 0)
        return self(root(squared))

    def product(
        self, distances: list[Array], usable: Bool[Array, "... n"]
    ) -> Float[Array, "... n"]:
        """The product of the kernels of several coordinates, zero where a point is not usable."""
        if self.compact:
            return jnp.where(usable, math.prod(map(self, distances)), 0)
        # Relative to the nearest point, so that a far query does not underflow to nothing.
        squared = sum((distance**2 for distance in distances), jnp.zeros(()))
        nearest = jnp.min(jnp.where(usable, squared, jnp.inf), -1, keepdims=True)
        return jnp.where(usable, jnp.exp(-0.5 * jnp.where(usable, squared - nearest, 0)), 0)


_KERNELS = {
    "epanechnikov": Kernel(lambda u: (1 - u) * (1 + u), 5**-0.5),
    "gaussian": Kernel(lambda u: jnp.exp(-0.5 * u**2), 1.0, compact=False),
    "uniform": Kernel(jnp.ones_like, 3**-0.5),
    "triangular": Kernel(lambda u: 1 - jnp.abs(u), 6**-0.5),
    "biweight": Kernel(lambda u: ((1 - u) * (1 + u)) ** 2, 7**-0.5),
    "triweight": Kernel(lambda u: ((1 - u) * (1 + u)) ** 3, 1 / 3),
    "tricube": Kernel(lambda u: (1 - jnp.abs(u) ** 3) ** 3, (35 / 243) ** 0.5),
    "cosine": Kernel(lambda u: jnp.cos(jnp.pi / 2 * u), (1 - 8 / jnp.pi**2) ** 0.5),
}
_ALIASES = {"quadratic": "epanechnikov", "quartic": "biweight", "rectangular": "uniform"}


def as_kernel(name: str) -> Kernel:
    if not isinstance(name, str) or _ALIASES.get(name, name) not in _KERNELS:
        raise ValueError(f"`kernel` must be one of {', '.join(_KERNELS)}, not {name!r}.")
    return _KERNELS[_ALIASES.get(name, name)]
