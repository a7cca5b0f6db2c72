"""Principal axes, with derivatives that survive repeated and zero eigenvalues."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .arrays import epsilon
from .linear import contract


def _decompose(data: Array) -> tuple[Array, Array]:
    """Eigenvalues of dataᵀdata, largest first, and their eigenvectors in columns."""
    rows, columns = data.shape
    if (
        rows > columns > 256
    ):  # Here an SVD is ten times slower, for accuracy that only small axes need.
        values, vectors = jnp.linalg.eigh(contract("ni,nj->ij", data, data))
        return values[::-1], vectors[:, ::-1]
    _, singular, vectors = jnp.linalg.svd(data, full_matrices=False)
    return singular**2, vectors.T


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def principal_axes(data: Float[Array, "n N"], count: int) -> Float[Array, "N count"]:
    """The leading unit eigenvectors of dataᵀdata. Any beyond the data's shape are zero."""
    vectors = _decompose(data)[1][:, :count]
    return jnp.pad(vectors, ((0, 0), (0, count - vectors.shape[1])))


@principal_axes.defjvp
def _axes_tangent(count: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """First-order perturbation theory, without the terms of eigenvalues that coincide."""
    (data,), (change,) = primals, tangents
    values, vectors = _decompose(data)
    axes = vectors[:, :count]
    pushed = sum(
        contract("ni,nk->ik", a, contract("nj,jk->nk", b, axes))
        for a, b in ((data, change), (change, data))
    )

    def reciprocal(gap: Array) -> Array:
        distinct = jnp.abs(gap) > 16 * epsilon() * (values[:count] + epsilon() * values[0])
        return jnp.where(distinct, 1 / jnp.where(distinct, gap, 1), 0)

    within = contract("ij,ik->jk", vectors, pushed)
    turn = contract("ij,jk->ik", vectors, within * reciprocal(values[:count] - values[:, None]))
    if vectors.shape[1] < len(vectors):  # The rest of the space has eigenvalue zero.
        turn += (pushed - contract("ij,jk->ik", vectors, within)) * reciprocal(values[:count])
    widths = (0, 0), (0, count - axes.shape[1])
    return jnp.pad(axes, widths), jnp.pad(turn, widths)
