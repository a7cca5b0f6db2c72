"""Derivatives that JAX cannot take unaided.

A smoother visits only the readings inside each window, so with a traced bandwidth its loop has no
fixed length, and JAX cannot reverse it. Two facts fill that in: the smoother is linear in the
readings, and the bandwidth is one number, whose derivative forward mode gives in one pass.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree

from .arrays import Tree
from .compiling import either, most_steps


def dynamic_sum(term: Callable[[Array], PyTree], count: Array) -> PyTree:
    """Σ term(k) for k below `count`. Later terms must be zero, since `vmap` may add some."""
    term = jax.jit(term, inline=True)  # So that finding its shape does not trace it a second time.
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, jnp.int32(0)))

    def add(step: Array, total: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, total, term(step))

    return jax.lax.fori_loop(jnp.int32(0), most_steps(count), add, zeros)


def transposable_sum(term: Callable[[Array, Array], Array], count: Array, data: Array) -> Array:
    """Σ term(k, data) for terms linear in `data`, in a form that JAX can transpose.

    `custom_linear_solve` is the one public way to supply a transpose that also works under `vmap`.
    With L the sum and A = [[0, Lᵀ], [L, 0]], the symmetric system (p, q) ↦ (q, p − Aq) has the
    solution (u, v) ↦ (v + Au, u), from which Lx is read. XLA discards the unused half.
    """
    shape = jax.ShapeDtypeStruct(data.shape, data.dtype)

    def both_ways(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        def transposed(k: Array) -> Array:
            return jax.linear_transpose(lambda x: term(k, x), shape)(pair[1])[0]

        return dynamic_sum(transposed, count), dynamic_sum(lambda k: term(k, pair[0]), count)

    def zeros(like: Any) -> Array:
        # Padding an empty slice of the data gives zeros that JAX sees as linear in them.
        return jax.lax.pad(
            data.reshape(-1)[:0], jnp.zeros((), data.dtype), [(0, like.size, 0)]
        ).reshape(like.shape)

    result = zeros(jax.eval_shape(term, jnp.int32(0), shape))
    return jax.lax.custom_linear_solve(
        lambda x: (x[1], jax.tree.map(jnp.subtract, x[0], both_ways(x[1]))),
        ((data, result), (zeros(data), result)),
        solve=lambda _, x: (jax.tree.map(jnp.add, x[1], both_ways(x[0])), x[0]),
        symmetric=True,
    )[0][1]


def differentiable(function: Callable[..., PyTree]) -> Callable[[Array, Array, PyTree], PyTree]:
    """Give `function(scalar, data, constants, transposable)`, linear in `data`, derivatives."""

    def with_slope(scalar: Array, *rest: Any) -> PyTree:
        return jax.jvp(lambda s: function(s, *rest), (scalar,), (jnp.ones_like(scalar),))

    @jax.custom_jvp
    def wrapped(scalar: Array, data: Array, constants: PyTree) -> PyTree:
        return function(scalar, data, constants, False)

    def rule(primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
        scalar, _, constants = primals
        if isinstance(tangents[0], SymbolicZero):
            value = wrapped(*primals)
            tangent = jax.tree.map(jnp.zeros_like, value)
        else:
            value, slope = differentiable(with_slope)(*primals)
            tangent = jax.tree.map(lambda x: x * tangents[0], slope)
        if not isinstance(tangents[1], SymbolicZero):
            tangent = jax.tree.map(jnp.add, tangent, function(scalar, tangents[1], constants, True))
        return value, tangent

    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def with_rule_kept(function: Callable[..., Tree], *primals: PyTree) -> Tree:
    """A `custom_jvp` function's result, for its own rule to return.

    When JAX reverses a `scan`, it strips such calls of their rules, and a second derivative then
    silently loses a term. It leaves whole a branch whose condition may vary, so this hides in one.
    """
    probe = jnp.stack([leaf.ravel()[:1].sum() for leaf in jax.tree.leaves(primals)])
    shapes = jax.eval_shape(function, *primals)
    return either(
        (probe == probe) | (probe != probe),
        lambda: function(*primals),
        lambda: jax.tree.map(jnp.zeros_like, shapes),
    )
