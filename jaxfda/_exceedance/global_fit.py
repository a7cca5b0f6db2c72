"""Global Fréchet regression: the analogue of linear regression."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._numerics.linear import contract, ratio, root, weighted_mean
from .._numerics.reductions import first
from .._numerics.staging import compiled, settled
from .exceedance import Exceedance
from .fit import FrechetFit, Sample, Smoother, collinearity_tolerance, gather, prepare


class GlobalFrechetFit(FrechetFit):
    """The result of `global_frechet`."""

    def leverage(self) -> Float[Array, " n"]:
        """For each group, how much its own curves decide their fitted values."""
        return _leverage(self.sample.x, self.weights, self.groups)


class _Plane(NamedTuple):
    """The p + 1 coefficient curves, which is all that a global fit needs."""

    centre: Float[Array, " p"]
    mean: Float[Array, " m"]
    slopes: Float[Array, "p m"]


class _Linear(Smoother):
    def prepare(self, x: Array, weights: Array, responses: Array) -> _Plane:
        centre = weighted_mean(x, weights)
        basis, transform, independent = orthogonalise(x - centre, weights)
        # One pass over the responses gives their mean and their slopes.
        origin = settled(jax.lax.stop_gradient(responses[first(weights > 0)]))
        averages = jnp.vstack([weights / weights.sum(), basis.T * root(weights)])
        shift, projections = jnp.split(contract("pn,nm->pm", averages, responses - origin), [1])
        mean = origin + shift[0]
        # Rounding leaves the basis slightly short of orthogonal to the constant.
        slopes = contract(
            "pq,qm->pm", transform, projections - averages[1:].sum(1)[:, None] * shift
        )
        return _Plane(centre, jnp.where(independent.all(), mean, jnp.nan), slopes)

    def apply(self, prepared: _Plane, x: Array, in_sample: bool = False) -> Array:
        return prepared.mean + contract("kp,pm->km", x - prepared.centre, prepared.slopes)

    def cost(self, sample: Sample) -> int:
        return len(sample.space.levels)


def orthogonalise(
    x: Float[Array, "n p"], weights: Float[Array, " n"]
) -> tuple[Array, Array, Array]:
    """An orthonormal basis for the columns of √w x; the matrix that takes them to it; and which
    columns the earlier ones leave unexplained.

    Normal equations would square the condition number, which float32 cannot afford for a
    polynomial in calendar years. This is Gram–Schmidt, applied twice to each column.
    """
    count = len(x)
    unit = ratio(1, jax.lax.stop_gradient(jnp.abs(x).max(0)))
    # The identity rides along, and so records what is done to each column.
    columns = jnp.concatenate([(x * root(weights)[:, None] * unit).T, jnp.diag(unit)], 1)

    def add(basis: Array, item: tuple[Array, Array]) -> tuple[Array, Array]:
        index, column = item
        least = (collinearity_tolerance() / 2) ** 2 * jnp.sum(column[:count] ** 2)
        for _ in range(2):
            column -= contract(
                "p,pn->n", contract("pn,n->p", basis[:, :count], column[:count]), basis
            )
        square = jnp.sum(column[:count] ** 2)
        return basis.at[index].set(column * ratio(1, root(square))), square > least

    basis, independent = jax.lax.scan(
        add, jnp.zeros_like(columns), (jnp.arange(len(columns)), columns)
    )
    return basis[:, :count].T, basis[:, count:].T, independent


@compiled
def _leverage(x: Array, weights: Array, groups: Array) -> Array:
    basis = orthogonalise(x - weighted_mean(x, weights), weights)[0]
    return jax.ops.segment_sum(weights / weights.sum() + jnp.sum(basis**2, 1), groups, len(x))


def global_frechet(
    x: Any,
    exceedances: Exceedance,
    *,
    lower: Any = None,
    upper: Any = None,
    weights: Any = None,
    groups: Any = None,
    formula: str | None = None,
    levels: int | None = None,
) -> GlobalFrechetFit:
    """Regress exceedances on covariates, with quantiles linear in them.

    The prediction at x averages the curves' quantile functions with weights
    1 + (Xᵢ − X̄)ᵀ Σ⁻¹ (x − X̄), and projects the result onto non-decreasing functions: eqs. 19 and
    20 of the exceedance paper, after Petersen and Müller (2019).

    Args:
        x: Covariates: `(n,)`, `(n, p)` or a dataframe, whose text and categorical columns are
            coded. Arrays pair with curves by position. A dataframe pairs by id if the curves came
            from `Curves.from_frame`.
        exceedances: The responses. NaN ones are left out, with a warning.
        lower: The least value that a predicted curve may take.
        upper: The greatest.
        weights: A non-negative weight for each curve, or the name of a column of `x`.
        groups: A label for each curve, or the name of a column, where curves are not independent:
            the person behind seven days, say. Tuning, bands, tests and conformal radii respect it.
        formula: The right-hand side of a formulaic formula, such as `"age * sex"`.
        levels: How many quantile levels to store. By default 200, or the levels of
            `from_quantiles` input.

    Examples:
        >>> data = fda.datasets.fort_collins()
        >>> fit = fda.global_frechet(data.year, fda.exceedance(fda.smooth(data.average, 14)))
        >>> print(fit.predict([1900, 1999]).time_above(70).round())
        [ 7. 50.]
    """
    sample, design = gather(x, exceedances, lower, upper, weights, groups, formula, levels)
    plane = prepare(_Linear(), sample.x, sample.weights, sample.quantiles)
    return GlobalFrechetFit(_Linear(), sample, plane, exceedances, design)
