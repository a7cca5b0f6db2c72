"""Principal axes, with derivatives that survive repeated and zero eigenvalues."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._runtime.arrays import epsilon, on_cpu
from .._runtime.derivatives import with_rule_kept
from .arithmetic import contract, ratio, root

_MOST_REFINED = 256


@jax.custom_jvp
def _decompose(data: Array) -> tuple[Array, Array]:
    """Eigenvalues of dataᵀdata, largest first, and their eigenvectors in columns."""
    rows, columns = data.shape
    if rows <= columns or (columns <= _MOST_REFINED and not on_cpu()):
        _, singular, vectors = jnp.linalg.svd(data, full_matrices=False)
        return singular**2, vectors.T
    values, vectors = jnp.linalg.eigh(contract("ni,nj->ij", data, data))
    if columns > _MOST_REFINED:
        return values[::-1], vectors[:, ::-1]
    # Squaring lost the small axes. Turned onto these axes and scaled, the data are well
    # conditioned, so squaring again loses nothing: the accuracy of an SVD, for a fraction of its
    # time.
    turned = contract("ni,ij->nj", data, vectors)
    gram = contract("ni,nj->ij", turned, turned)
    lengths = jnp.sqrt(jnp.diagonal(gram))
    spread, mixing = jnp.linalg.eigh(gram * ratio(1, lengths)[None] * ratio(1, lengths)[:, None])
    _, singular, rest = jnp.linalg.svd(root(spread)[:, None] * mixing.T * lengths[None])
    return singular**2, contract("ij,kj->ik", vectors, rest)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def principal_axes(data: Float[Array, "n N"], count: int) -> Float[Array, "N count"]:
    """The leading unit eigenvectors of dataᵀdata. Any beyond the data's shape are zero."""
    vectors = _decompose(data)[1][:, :count]
    return jnp.pad(vectors, ((0, 0), (0, count - vectors.shape[1])))


@principal_axes.defjvp
def _axes_tangent(count: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    values, vectors = with_rule_kept(_decompose, *primals)
    _, turn = _perturbed(*primals, *tangents, values, vectors, count)
    widths = (0, 0), (0, count - turn.shape[1])
    return jnp.pad(vectors[:, :count], widths), jnp.pad(turn, widths)


@_decompose.defjvp
def _decompose_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[tuple, tuple]:
    """Only the axes' second derivatives come here."""
    values, vectors = _decompose(*primals)
    return (values, vectors), _perturbed(*primals, *tangents, values, vectors, len(values))


def _perturbed(
    data: Array, change: Array, values: Array, vectors: Array, count: int
) -> tuple[Array, Array]:
    """How the leading eigenvalues and eigenvectors move, by first-order perturbation theory without
    the terms of eigenvalues that coincide.
    """
    axes = vectors[:, :count]
    pushed = sum(
        contract("ni,nk->ik", a, contract("nj,jk->nk", b, axes))
        for a, b in ((data, change), (change, data))
    )

    def reciprocal(gap: Array) -> Array:
        distinct = jnp.abs(gap) > 16 * epsilon() * (values[None, :count] + epsilon() * values[0])
        return jnp.where(distinct, 1 / jnp.where(distinct, gap, 1), 0)

    within = contract("ij,ik->jk", vectors, pushed)
    turn = contract(
        "ij,jk->ik", vectors, within * reciprocal(values[None, :count] - values[:, None])
    )
    if vectors.shape[1] < len(vectors):  # The rest of the space has eigenvalue zero.
        turn += (pushed - contract("ij,jk->ik", vectors, within)) * reciprocal(values[None, :count])
    return jnp.diagonal(within), turn
