"""Global Fréchet regression: the analogue of linear regression."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._numerics.arrays import adopt
from .._numerics.linear import contract, ratio, root, weighted_mean
from .._numerics.padding import trim
from .._numerics.staging import compiled
from .exceedance import Exceedance
from .fit import FrechetFit, Smoother, prepare
from .sample import Sample, collinearity_tolerance, gather


class GlobalFrechetFit(FrechetFit):
    """The result of `global_frechet`."""

    def leverage(self) -> Float[Array, " n"]:
        """For each group, how much its own curves decide their fitted values."""
        leverage = _leverage(self.sample.x, self.sample.weights, self.sample.groups)
        return adopt(trim(leverage, len(self.exceedances)))


class _Plane(NamedTuple):
    """The p + 1 coefficient curves, which is all that a global fit needs."""

    centre: Float[Array, " p"]
    mean: Float[Array, " m"]
    slopes: Float[Array, "p m"]


class _Linear(Smoother):
    def prepare(self, x: Array, weights: Array, responses: Array) -> _Plane:
        centre = weighted_mean(x, weights)
        basis, transform, independent = orthogonalise(x - centre[None], weights)
        # One pass over the responses gives their mean and their slopes.
        averages = jnp.vstack([weights / weights.sum(), basis.T * root(weights)[None]])
        mean, projections = jnp.split(contract("pn,nm->pm", averages, responses), [1])
        # Rounding leaves the basis slightly short of orthogonal to the constant.
        slopes = contract("pq,qm->pm", transform, projections - averages[1:].sum(1)[:, None] * mean)
        return _Plane(centre, jnp.where(independent.all(), mean[0], jnp.nan), slopes)

    def apply(self, prepared: _Plane, x: Array, in_sample: bool = False) -> Array:
        return prepared.mean[None] + contract(
            "kp,pm->km", x - prepared.centre[None], prepared.slopes
        )

    def cancelled(self, prepared: _Plane) -> Array:
        return jnp.abs(prepared.mean)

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
    columns = jnp.concatenate([(x * root(weights)[:, None] * unit[None]).T, jnp.diag(unit)], 1)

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
    basis = orthogonalise(x - weighted_mean(x, weights)[None], weights)[0]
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
            coded. Rows pair with curves by id where both have ids, and otherwise by position.
        exceedances: The responses. NaN ones are left out, with a warning.
        lower: The least value that a predicted curve may take.
        upper: The greatest.
        weights: A non-negative weight for each curve, or the name of a column of `x`.
        groups: A label for each curve, or the name of a column, where curves are not independent:
            the person behind seven days, say. Tuning, bands, tests and conformal radii respect it.
            Ids in several parts, such as (person, day), are grouped by the first unasked.
        formula: The right-hand side of a formulaic formula, such as `"age * sex"`.
        levels: How many quantile levels to store. They are then equally spaced. By default
            there are 200 such, with 54 more in the tails; or the levels of `from_quantiles` input.

    Examples:
        >>> data = fda.datasets.fort_collins()
        >>> fit = fda.global_frechet(data.year, fda.exceedance(fda.smooth(data.average, 14)))
        >>> print(fit.predict([1900, 1999]).time_above(70).round())
        [ 7. 50.]
    """
    sample, design = gather(x, exceedances, lower, upper, weights, groups, formula, levels)
    plane = prepare(_Linear(), sample)
    return GlobalFrechetFit(_Linear(), sample, plane, exceedances, design)
