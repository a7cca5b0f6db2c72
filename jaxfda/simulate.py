"""Simulation designs with known answers. Each works under `jit`, `vmap` and `monte_carlo`.

`curves` and `regression` are the exceedance paper's (arXiv:2504.02296, section 4).
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ._checks.arguments import (
    as_count,
    as_finite,
    as_key,
    as_non_negative,
    as_numbers,
    as_positive,
    as_scalar,
    as_share,
    check_size,
)
from ._checks.types import Numbers
from ._data.curves import Curves
from ._data.labels import Labels
from ._data.sampling import evenly_spaced
from ._distributions.exceedance import Exceedance, tabulate
from ._distributions.laws import graded_levels
from ._distributions.transform import exceedance
from ._math.arithmetic import contract
from ._runtime.arrays import as_working, to_jax
from ._runtime.chunks import map_rows
from ._runtime.compiling import compiled
from ._runtime.sizes import padded_length

__all__ = [
    "SimulatedCurves",
    "SimulatedRegression",
    "SimulatedSpatial",
    "curves",
    "regression",
    "spatial",
]

_FINE_POINTS = 1001
_POPULATION = 1024
# Each eigenfunction is √2 times the sine or cosine of this many cycles.
_WAVES = [
    (np.sin, 1),
    (np.cos, 1),
    (np.sin, 2),
    (np.cos, 3),
    (np.sin, 4),
    (np.cos, 5),
    (np.sin, 6),
    (np.cos, 7),
]
_EIGENVALUES = {1: 4 / np.arange(1, 9), 2: 3 / np.arange(1, 4)}
# The paper's m₀, by design and setting.
_BASELINES = {
    (None, 1): 20,
    (None, 2): 15,
    ("global", 1): 2,
    ("global", 2): 2,
    ("local", 1): 4,
    ("local", 2): 2,
}


class SimulatedCurves(eqx.Module):
    """The result of `curves`.

    Attributes:
        observed: The noisy readings.
        truth: The latent curves, at 1,001 times.
    """

    observed: Curves
    truth: Curves


class SimulatedRegression(eqx.Module):
    """The result of `regression`.

    Attributes:
        observed: The noisy readings.
        truth: The latent curves, at 1,001 times.
        x: Each curve's covariate.
    """

    observed: Curves
    truth: Curves
    x: Float[Array, " n"]
    design: str = eqx.field(static=True)
    setting: int = eqx.field(static=True)

    def conditional(self, x: Numbers) -> Exceedance:
        """The true conditional exceedance at each x: the population mean of the quantile functions.

        The mean is taken over 1,024 fixed draws with exact first and second moments.
        """
        x = as_working(as_finite(x, "x").reshape(-1))
        options = {
            "cost": _POPULATION * _FINE_POINTS,
            "design": self.design,
            "setting": self.setting,
        }
        return Exceedance.from_quantiles(map_rows(_mean_quantiles, x, **options), graded_levels())


class SimulatedSpatial(eqx.Module):
    """The result of `spatial`. Given its curve and site, each response is normal.

    Attributes:
        curves: The predictors.
        y: The responses.
        sites: Points in the unit square.
        mean: Each response's conditional mean.
        deviation: Its conditional standard deviation.
    """

    curves: Curves
    y: Float[Array, " n"]
    sites: Float[Array, "n 2"]
    mean: Float[Array, " n"]
    deviation: Float[Array, " n"]

    def expectile(self, level: Numbers) -> Float[Array, "n *m"]:
        """The true conditional expectile of each response."""
        standard = to_jax(_normal_expectile(as_working(as_share(level, "level"))))
        return jnp.vectorize(lambda z: self.mean + z * self.deviation, signature="()->(n)")(
            standard
        ).T


def curves(key: Array, n: int, points: int, noise: Numbers, *, setting: int = 1) -> SimulatedCurves:
    """Noisy curves softplus(μ + Σ ξₖ φₖ) on [0, 1].

    Setting 1 has eight components and noise variance `noise`² (1.5 + sin 4πt). Setting 2 has three,
    and variance `noise`².

    Args:
        key: A JAX random key.
        n: The number of curves.
        points: The number of equally spaced readings on each.
        noise: The paper's ν₀.
        setting: 1 or 2.

    Returns:
        The noisy curves, and the latent ones.

    Examples:
        >>> fda.simulate.curves(jax.random.key(0), 200, 100, 0.5).observed
        Curves(200 curves of up to 100 readings, times 0 to 1)
    """
    observed, truth, _ = _simulate(key, n, points, noise, None, setting)
    return SimulatedCurves(observed, truth)


def regression(
    key: Array, n: int, points: int, noise: Numbers, *, design: str = "global", setting: int = 1
) -> SimulatedRegression:
    """`curves` whose mean is κ μ(t), with κ depending on a covariate, and noise variance `noise`².

    With ε of variance 0.5, the `"global"` design has X ~ U(1, 5) and κ = 1 + 5X + ε. The `"local"`
    one has X ~ N(3, 0.5²) cut to [1, 5], and κ = 10 + 5X + 2X^1.5 + ε. In setting 2 it has
    κ = 10 + 5X − 3X² + 2X³ + ε, which is our guess: the paper gives the coefficients but no
    formula.

    Args:
        key: A JAX random key. This, `n`, `points`, `noise` and `setting` are as in `curves`.
        design: `"global"` or `"local"`.

    Returns:
        The curves and their covariates, with the true conditional exceedance.
    """
    if design not in ("global", "local"):
        raise ValueError(f"`design` must be 'global' or 'local', not {design!r}.")
    return SimulatedRegression(*_simulate(key, n, points, noise, design, setting), design, setting)


def spatial(
    key: Array,
    n: int,
    points: int,
    noise: Numbers = 0.5,
    *,
    correlation_length: Numbers = 0.05,
    trend: Numbers = 0.0,
) -> SimulatedSpatial:
    """Spatially correlated curves and responses, with known conditional expectiles.

    The curve at site s is a(s) + Σₖ ξₖ(s) φₖ(t) / k over three components, and its response is
    a(s) + sin ξ₁ + ξ₂ / 2 + `noise` (½ + sigmoid ξ₁) ε(s). The ξₖ and ε are independent standard
    normal fields, correlated as exp(−d² / 2 `correlation_length`²) at distance d.

    Args:
        key: A JAX random key.
        n: The number of sites, uniform on the unit square.
        points: The number of equally spaced readings on each curve.
        noise: The scale of the response's noise.
        correlation_length: The distance over which the fields vary.
        trend: The size of the trend a(s) = `trend` sin 2πs₁ cos πs₂.

    Returns:
        The curves, responses and sites, with the true conditional expectiles.
    """
    n, points, noise = _checked(n, points, noise)
    length = as_working(
        as_scalar(as_positive(correlation_length, "correlation_length"), "correlation_length")
    )
    size = as_working(as_scalar(as_finite(trend, "trend"), "trend"))
    values, *rest = _draw_spatial(as_key(key), noise, length, size, n=n, points=points)
    return SimulatedSpatial(_on_unit_grid(values), *to_jax(rest))


def _checked(n: int, points: int, noise: Numbers) -> tuple[int, int, Array]:
    n, points = as_count(n, "n", 1), as_count(points, "points", 2)
    shape = n, max(points, _FINE_POINTS)
    check_size(shape, "The simulated curves", "Use `monte_carlo` over smaller samples.")
    noise = as_non_negative(as_scalar(as_numbers(noise, "noise"), "noise"), "noise")
    return n, points, as_working(noise)


def _simulate(
    key: Array, n: int, points: int, noise: Numbers, design: str | None, setting: int
) -> tuple[Curves, Curves, Array]:
    n, points, noise = _checked(n, points, noise)
    key, setting = as_key(key), as_count(setting, "setting", 1, 2)
    observed, truth, x = _draw(key, noise, n=n, points=points, design=design, setting=setting)
    return _on_unit_grid(observed), _on_unit_grid(truth), to_jax(x)


def _on_unit_grid(values: Array) -> Curves:
    """Simulated values are complete, which `from_grid` could not know while tracing."""
    count, points = values.shape
    sampling = evenly_spaced(np.linspace(0, 1, points)[None], None, padded_length(values, 1))
    assert sampling is not None
    return Curves(to_jax(values), sampling, Labels.of(None, count), True)


def _normal(key: Array, shape: tuple[int, ...]) -> Array:
    """Drawn in float32, so that a key gives the same data in either precision."""
    return jax.random.normal(key, shape, jnp.float32).astype(float)


def _eigenfunctions(points: int, count: int) -> np.ndarray:
    return np.sqrt(2) * np.array(
        [wave(2 * np.pi * cycles * np.linspace(0, 1, points)) for wave, cycles in _WAVES[:count]]
    )


def _latent(
    draws: Float[Array, "n 1+K"], x: Array, points: int, design: str | None, setting: int
) -> Float[Array, "n points"]:
    angle, eigenvalues = 2 * np.pi * np.linspace(0, 1, points), _EIGENVALUES[setting]
    ripple = (setting == 1) * (np.sin(2 * angle) + 0.5 * np.cos(3 * angle))
    mean = _BASELINES[design, setting] + 2 * np.sin(angle) + ripple
    if design is None:
        scale = jnp.ones(len(draws))
    elif design == "global":
        scale = 1 + 5 * x + 0.5**0.5 * draws[:, 0]
    else:
        bend = 2 * x**1.5 if setting == 1 else -3 * x**2 + 2 * x**3
        scale = 10 + 5 * x + bend + 0.5**0.5 * draws[:, 0]
    shapes = np.vstack(
        [mean, np.sqrt(eigenvalues)[:, None] * _eigenfunctions(points, len(eigenvalues))]
    )
    raw = contract("nk,kt->nt", draws.at[:, 0].set(scale), shapes)
    # Softplus. Its bend is no more part of the answer than the draws' last digits are, and `log1p`
    # or float64 would take longer than all the rest of a replicate.
    return jnp.maximum(raw, 0) + jnp.log(1 + jnp.exp(-jnp.abs(raw).astype(jnp.float32)))


@compiled
def _draw(
    key: Array, noise: Array, *, n: int, points: int, design: str | None, setting: int
) -> tuple[Array, Array, Array]:
    for_scores, for_noise, for_x = jax.random.split(key, 3)
    draws = _normal(for_scores, (n, 1 + len(_EIGENVALUES[setting])))
    if design == "local":
        x = 3 + 0.5 * jax.random.truncated_normal(for_x, -4, 4, (n,), jnp.float32).astype(float)
    else:
        x = jax.random.uniform(for_x, (n,), jnp.float32, 1, 5).astype(float)
    uneven = design is None and setting == 1
    variance = 1.5 + np.sin(4 * np.pi * np.linspace(0, 1, points)) if uneven else np.ones(1)
    deviation = noise * np.sqrt(variance)
    observed = _latent(draws, x, points, design, setting) + deviation[None] * _normal(
        for_noise, (n, points)
    )
    return observed, _latent(draws, x, _FINE_POINTS, design, setting), x


@functools.cache
def _population(columns: int) -> np.ndarray:
    """Antithetic normal draws, whitened so that their covariance is exact."""
    half = np.linalg.qr(np.random.default_rng(0).normal(size=(_POPULATION // 2, columns)))[0]
    return np.vstack([half, -half]) * np.sqrt(_POPULATION / 2)


def _mean_quantiles(x: Array, *, design: str, setting: int) -> Array:
    latent = _latent(
        jnp.asarray(_population(1 + len(_EIGENVALUES[setting]))), x, _FINE_POINTS, design, setting
    )
    return tabulate(exceedance(_on_unit_grid(latent)), graded_levels()).mean(0)


@compiled
def _draw_spatial(
    key: Array, noise: Array, length: Array, trend: Array, *, n: int, points: int
) -> tuple[Array, ...]:
    for_sites, for_waves, for_heights = jax.random.split(key, 3)
    sites = jax.random.uniform(for_sites, (n, 2), jnp.float32).astype(float)
    # Random Fourier features: each field is exactly standard normal at a site, with no n × n
    # matrix.
    waves = 256
    phases = contract("nd,dw->nw", sites, _normal(for_waves, (2, waves)) / length)
    features = jnp.concatenate([jnp.cos(phases), jnp.sin(phases)], 1) / np.sqrt(waves)
    fields = contract("nw,wf->fn", features, _normal(for_heights, (2 * waves, 4)))
    shift = trend * jnp.sin(2 * np.pi * sites[:, 0]) * jnp.cos(np.pi * sites[:, 1])
    values = shift[:, None] + contract(
        "kn,kt->nt", fields[:3], _eigenfunctions(points, 3) / np.arange(1, 4)[:, None]
    )
    mean = shift + jnp.sin(fields[0]) + fields[1] / 2
    deviation = noise * (0.5 + jax.nn.sigmoid(fields[0]))
    return values, mean + deviation * fields[3], sites, mean, deviation


@compiled
def _normal_expectile(level: Array) -> Array:
    """Newton's method on the expectile's equation, which is convex on each side of zero."""

    def improve(value: Array, _: None) -> tuple[Array, None]:
        above, below = jax.scipy.stats.norm.sf(value), jax.scipy.stats.norm.cdf(value)
        return (2 * level - 1) * jax.scipy.stats.norm.pdf(value) / (
            level * above + (1 - level) * below
        ), None

    return jax.lax.scan(improve, jnp.zeros_like(level), length=30)[0]
