"""A global Fréchet regression's coefficients, with their standard errors."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._checks.arguments import as_key, as_numbers, as_scalar, as_share
from .._checks.messages import flagged, listing, renaming, warn
from .._checks.printing import fields_text, table_text
from .._checks.types import Frame, Numbers
from .._data.resampling import Resampling, widest
from .._data.sample import check_clusters
from .._data.tables import frame_of
from .._math.arithmetic import contract, extent, nearest_zero, ratio, root
from .._math.student import critical_value, normal_tail, two_sided_tail
from .._regression.global_frechet import GlobalFrechetFit, centred_basis, check_global
from .._regression.local_frechet import LocalFrechetFit
from .._runtime.arrays import as_working, known, to_jax
from .._runtime.compiling import compiled

_DEFAULT_LEVELS = 0.1, 0.5, 0.9
_DEGREES_ALWAYS_ENOUGH = 4  # With a term for each cluster, others can still be estimated.
_DRAWS = 8192
_COLUMNS = "estimate", "standard_error", "lower", "upper", "p_value"


class Effects(eqx.Module):
    """The result of `effects`. Its arrays have a row for each term, and a column for each of `at`.

    Attributes:
        estimate: The change in the time above a threshold, or in a quantile, for each unit of a
            term. The intercept is the value where every other term is zero.
        standard_error: The estimate's standard error.
        lower: The lower end of its confidence interval.
        upper: The upper end.
        p_value: For the two-sided test that the effect is zero.
        degrees: The degrees of freedom of the Student's t behind those three.
        at: The thresholds or levels.
        confidence: The intervals' chance of covering.
        clusters: How many independent curves, groups or blocks of time the errors rest on.
        terms: The rows' names, with the intercept first.
        kind: What `at` holds: `"threshold"` or `"level"`.
    """

    estimate: Float[Array, "terms m"]
    standard_error: Float[Array, "terms m"]
    lower: Float[Array, "terms m"]
    upper: Float[Array, "terms m"]
    p_value: Float[Array, "terms m"]
    degrees: Float[Array, "terms m"]
    at: Float[Array, " m"]
    confidence: Float[Array, ""]
    clusters: Int[Array, ""]
    terms: tuple[str, ...] = eqx.field(static=True)
    kind: str = eqx.field(static=True)
    simultaneous: bool = eqx.field(static=True)
    cluster_name: str = eqx.field(static=True)

    def to_frame(self, *, backend: str = "pandas") -> Frame:
        """A row for each threshold or level and each term, for `"pandas"` or `"polars"`."""
        at = np.asarray(self.at).astype(str).astype(float)  # So that float32's 0.9 is still 0.9.
        keys = {"term": np.tile(self.terms, len(at)), self.kind: np.repeat(at, len(self.terms))}
        numbers = {x: np.asarray(getattr(self, x)).T.ravel() for x in (*_COLUMNS, "degrees")}
        return frame_of(keys | numbers, backend)

    def __repr__(self) -> str:
        if known(self) is None or self.estimate.ndim != 2:
            return fields_text(self, *_COLUMNS)
        response = "time at or above each" if self.kind == "threshold" else "quantile at each"
        manner = f"simultaneous over the {self.kind}s" if self.simultaneous else "each by itself"
        return (
            f"Effects on the {response} {self.kind}\n"
            f"{int(self.clusters):,} {self.cluster_name}; "
            f"{100 * self.confidence:.4g}% intervals, {manner}\n\n"
            + table_text(self.to_frame(), [self.kind, "term"])
        )


def effects(
    fit: GlobalFrechetFit,
    key: PRNGKeyArray,
    *,
    thresholds: Numbers | None = None,
    levels: Numbers | None = None,
    confidence: Numbers = 0.95,
    simultaneous: bool = False,
) -> Effects:
    """Each term's effect on the time above thresholds, or on quantiles: a table of coefficients.

    They are the weighted least squares coefficients of each curve's own `time_above` or `quantile`,
    and so the slopes of `expected_time_above` or of `predict` before any projection.

    Standard errors allow for unequal variances, and for the fit's `groups`, `order` and `strata`.
    A survey's come from Taylor linearisation, on the design's degrees of freedom, as in R's survey.
    Others are sandwich errors by cluster, with the small-sample corrections of Bell and McCaffrey
    (2002).

    Args:
        fit: From `global_frechet`.
        key: A JAX random key, for simultaneous intervals. Nothing else is random.
        thresholds: One or several.
        levels: Levels of quantiles instead. With neither, they are 0.1, 0.5 and 0.9.
        confidence: The intervals' chance of covering.
        simultaneous: Let each term's intervals and p-values hold over all thresholds or levels at
            once, rather than at each by itself.

    Returns:
        The effects. Print them, take `to_frame()`, or draw them with `plot.effects`.

    Examples:
        >>> data = fda.datasets.fort_collins()
        >>> days = fda.exceedance(data.average, interpolation="step")
        >>> fit = fda.global_frechet(data.year, days, order=data.year)
        >>> found = fda.effects(fit, jax.random.key(0), thresholds=70)
        >>> [round(100 * float(x[1, 0])) for x in (found.lower, found.estimate, found.upper)]
        [15, 26, 37]
    """
    if isinstance(fit, LocalFrechetFit):
        raise TypeError(
            "A local fit has no coefficients, so it has no `effects`. Use `global_frechet`, with a "
            "`formula` such as 'bs(age, df=4)' for a curve; or put a `bootstrap_band` on the "
            "difference of two predictions."
        )
    check_global(fit)
    if thresholds is not None and levels is not None:
        raise ValueError("Give `thresholds` or `levels`, not both.")
    kind = "level" if thresholds is None else "threshold"
    given = thresholds if thresholds is not None else _DEFAULT_LEVELS if levels is None else levels
    at = as_numbers(given, f"{kind}s")
    if at.ndim > 1 or at.size == 0:
        raise ValueError(f"`{kind}s` must be a number or a vector, but has shape {at.shape}.")
    chance = as_working(as_scalar(as_share(confidence, "confidence"), "confidence"))
    terms, key, at = ("Intercept", *fit.covariates.terms), as_key(key), at.reshape(-1)
    check_clusters(fit.sample, min(len(terms), _DEGREES_ALWAYS_ENOUGH))
    with renaming("u", "thresholds"), renaming("q", "levels"):
        ask = fit.exceedances.quantile if thresholds is None else fit.exceedances.time_above
        responses = fit.sample.fitted_to(ask(at))

    zero = fit.covariates.origin.offsets(np.zeros((1, len(terms) - 1)))
    shared = fit.data.x, zero, responses, fit.sample.resamplings(), chance
    found, clusters = _effects(*shared, key if simultaneous else None)
    if len(lone := flagged((found.standard_error == np.inf).any(1))):
        warn(
            f"The interval is infinite for {listing([terms[k] for k in lone], 'term')}: one curve "
            "or cluster alone decides part of the effect, as in a category of one, so its variance "
            "cannot be estimated. Merge such a category with another."
        )
    settings = terms, kind, simultaneous, fit.sample.cluster_name
    return to_jax(Effects(*found, as_working(at), chance, clusters, *settings))


class _Inference(NamedTuple):
    estimate: Float[Array, "*terms m"]
    standard_error: Float[Array, "*terms m"]
    lower: Float[Array, "*terms m"]
    upper: Float[Array, "*terms m"]
    p_value: Float[Array, "*terms m"]
    degrees: Float[Array, "*terms m"]


@compiled
def _effects(
    x: Float[Array, "n p"],
    zero: Float[Array, "1 p"],
    y: Float[Array, "n m"],
    resamplings: list[Resampling],
    confidence: Array,
    key: Array | None,
) -> tuple[_Inference, Int[Array, ""]]:
    weights = resamplings[0].weights / resamplings[0].weights.sum()
    centre, basis = centred_basis(x, weights)
    columns = jnp.vstack([jnp.ones_like(weights), basis.columns])
    # Each term as a combination of those orthonormal columns.
    intercept = jnp.append(1, contract("qp,p->q", basis.transform, zero[0] - centre))
    terms = jnp.vstack([intercept, jnp.pad(basis.transform.T, ((0, 0), (1, 0)))])

    y = jnp.where(weights[:, None] > 0, y, 0)
    sound = ~jnp.isnan(y).any(0) & basis.independent.all() & ~jnp.isnan(confidence)
    y = jnp.where(sound[None], y, 0)
    origin = nearest_zero(*extent(y, weights > 0))
    residuals, projections = jnp.where(weights[:, None] > 0, y - origin[None], 0), 0
    for _ in range(2):  # The second pass takes out the first one's rounding.
        step = contract("qn,nm->qm", columns * weights[None], residuals)
        residuals, projections = (
            residuals - contract("qn,qm->nm", columns, step),
            projections + step,
        )
    estimates = contract("tq,qm->tm", terms, projections).at[0].add(origin)
    unit = jax.lax.stop_gradient(jnp.abs(residuals).max(0))  # Squares must not overflow.
    residuals *= ratio(1, unit)[None]

    def infer(term: Array, estimate: Array, resampling: Resampling) -> _Inference:
        size = jax.lax.stop_gradient(jnp.abs(term).max())
        shares = weights * contract("q,qn->n", term / size, columns)
        scores = resampling.totals(shares[:, None] * residuals)
        if resampling.strata is None:
            gains, degrees, estimable = _small_sample(shares, columns, weights, resampling)
            scores *= jnp.sqrt(gains * resampling.inflation)[:, None]
        else:
            scores, degrees, estimable = resampling.contrasts(scores), resampling.degrees(), True
        error = size * unit * root(jnp.sum(scores**2, 0))
        return _student(estimate, error, estimable, scores, 1.0 * degrees, confidence, key)

    found = jax.lax.map(
        lambda row: widest(infer(*row, resampling=r) for r in resamplings), (terms, estimates)
    )
    clusters = functools.reduce(jnp.minimum, (r.filled().sum() for r in resamplings))
    return jax.tree.map(lambda x: jnp.where(sound[None], x, jnp.nan), found), clusters


def _small_sample(
    shares: Float[Array, " n"], columns: Float[Array, "q n"], weights: Array, resampling: Resampling
) -> tuple[Float[Array, " clusters"], Array, Array]:
    """For the estimate Σ sharesᵢ yᵢ: what makes each cluster's squared score unbiased, the degrees
    of freedom of their sum, and whether every cluster's has any information.

    If the y had covariance I, the scores' would be Γ = D + U M U′, since fitting shrinks residuals.
    Satterthwaite's degrees of freedom are (tr Γ)² / tr Γ², once its diagonal is scaled back to D.
    """
    shares /= jnp.sqrt(jnp.sum(shares**2))
    weighted, eye = columns * weights[None], jnp.eye(len(columns))
    d = resampling.totals(shares**2)
    u = resampling.totals((jnp.vstack([columns, weighted]) * shares[None]).T)
    m = jnp.block([[contract("in,jn->ij", weighted, weighted), -eye], [-eye, 0 * eye]])
    um = contract("gi,ij->gj", u, m)
    shrinkage = jnp.sum(um * u, 1)
    informative = d + shrinkage > 1e-3 * d
    gains = ratio(d, jnp.where(informative, d + shrinkage, 0), 1.0)
    product = contract("gi,gj->ij", um * gains[:, None], u)
    squares = jnp.sum(gains**2 * d * (d + 2 * shrinkage)) + jnp.sum(product * product.T)
    degrees = jnp.clip(ratio(1, squares, 1.0), 1, jnp.maximum(resampling.degrees(), 1))
    return gains, degrees, jnp.all(informative | (d < 1e-6))


def _student(
    estimate: Float[Array, " m"],
    error: Float[Array, " m"],
    estimable: Array | bool,
    scores: Float[Array, "clusters m"],
    degrees: Array,
    confidence: Array,
    key: Array | None,
) -> _Inference:
    """One term's intervals and tests; with a key, for the largest of its m statistics."""
    t = ratio(jnp.abs(estimate), error, jnp.where(estimate == 0, 0, jnp.inf))
    p_value, tail = two_sided_tail(t, degrees), 1 - confidence
    if key is not None:
        least, count = _least_p_values(jax.lax.stop_gradient(scores), key), len(estimate)
        tail = jnp.clip(jnp.quantile(least, tail), tail / count, tail)
        adjusted = jnp.searchsorted(least, p_value, side="right") / _DRAWS
        p_value = jnp.clip(adjusted, p_value, count * p_value)
    margin = jnp.where(estimable, critical_value(tail, degrees) * error, jnp.inf)
    error, p_value = jnp.where(estimable, error, jnp.inf), jnp.where(estimable, p_value, 1)
    ends = estimate - margin, estimate + margin
    return _Inference(estimate, error, *ends, p_value, jnp.full_like(estimate, degrees))


def _least_p_values(scores: Float[Array, "clusters m"], key: Array) -> Float[Array, " draws"]:
    """Sorted draws of the least of m p-values, for estimates correlated as the scores are."""
    scores *= ratio(1, root(jnp.sum(scores**2, 0)))[None]
    values, vectors = jnp.linalg.eigh(contract("gi,gj->ij", scores, scores))
    factor = contract("ik,jk->ij", vectors * root(values)[None], vectors)
    draws = contract("di,ij->dj", jax.random.normal(key, (_DRAWS, len(factor))), factor)
    return jnp.sort(normal_tail(jnp.abs(draws).max(1)))
