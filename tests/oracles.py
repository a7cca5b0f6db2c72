"""Slow, obvious versions of the estimators, in NumPy and SciPy."""

import jax
import numpy as np
from scipy import optimize

KERNELS = {
    "epanechnikov": lambda u: np.maximum(1 - u**2, 0),
    "gaussian": lambda u: np.exp(-(u**2) / 2),
    "uniform": lambda u: 1.0 * (np.abs(u) < 1),
    "triangular": lambda u: np.maximum(1 - np.abs(u), 0),
    "biweight": lambda u: np.maximum(1 - u**2, 0) ** 2,
    "triweight": lambda u: np.maximum(1 - u**2, 0) ** 3,
    "tricube": lambda u: np.maximum(1 - np.abs(u) ** 3, 0) ** 3,
    "cosine": lambda u: np.cos(np.pi * u / 2) * (np.abs(u) < 1),
}


def least_squares(design, y, weights):
    root = np.sqrt(weights)
    return np.linalg.lstsq(design * root[:, None], (y.T * root).T, rcond=None)[0]


def local_polynomial(times, values, grid, bandwidth, kernel="epanechnikov", degree=1):
    present = ~np.isnan(values)
    scaled = (times[present] - np.asarray(grid)[:, None]) / bandwidth
    fits = [
        least_squares(np.vander(u, degree + 1), values[present], KERNELS[kernel](u)) for u in scaled
    ]
    return np.array(fits)[:, -1]


def time_above(times, values, u, max_gap=np.inf):
    present = ~np.isnan(values)
    times, values = times[present], values[present]
    total = 0.0
    for step, a, b in zip(np.diff(times), values[:-1], values[1:], strict=True):
        low, high = min(a, b), max(a, b)
        if step <= max_gap and u <= high:
            total += step if u <= low else step * (high - u) / (high - low)
    return total


def quantiles(times, values, levels):
    """By bisection on the exact distribution function."""
    low, high = np.minimum(values[:-1], values[1:]), np.maximum(values[:-1], values[1:])
    share = np.diff(times) / np.ptp(times)
    left, right = np.full(len(levels), values.min()), np.full(len(levels), values.max())
    for _ in range(60):
        u = (left + right)[:, None] / 2
        below = np.where(
            u >= high, 1, np.clip((u - low) / np.where(high > low, high - low, 1), 0, 1)
        )
        short = below @ share < levels
        left, right = np.where(short, u[:, 0], left), np.where(short, right, u[:, 0])
    return right


def isotonic(rows, weights=None):
    return np.array([optimize.isotonic_regression(row, weights=weights).x for row in rows])


def assert_derivatives(function, point, rtol=1e-5, step=1e-6):
    """Forward and reverse mode agree with a central difference along a random direction."""
    rng = np.random.default_rng(1)
    point = jax.tree.map(lambda x: np.asarray(x, float), point)
    direction = jax.tree.map(lambda x: rng.normal(size=x.shape), point)
    ahead, behind = (
        function(jax.tree.map(lambda x, d, s=s: x + s * d, point, direction)) for s in (step, -step)
    )
    expected = (ahead - behind) / (2 * step)
    assert abs(expected) > 1e-8
    forward = jax.jit(lambda p, d: jax.jvp(function, (p,), (d,))[1])(point, direction)
    gradient = jax.jit(jax.grad(function))(point)
    reverse = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    np.testing.assert_allclose([forward, reverse], float(expected), rtol=rtol)


def local_expectile(offsets, y, weights, level):
    """The intercept, by a general-purpose minimiser and then reweighting until the signs hold."""
    design = np.column_stack([np.ones(len(y)), offsets])

    def tilted(beta):
        return weights * np.where(y > design @ beta, level, 1 - level)

    beta = optimize.least_squares(
        lambda beta: np.sqrt(tilted(beta)) * (y - design @ beta),
        least_squares(design, y, weights),
        xtol=1e-15,
        ftol=1e-15,
        gtol=1e-15,
    ).x
    return least_squares(design, y, tilted(beta))[0]


def local_quantile(offsets, y, weights, level):
    """The intercept, by linear programming."""
    design, identity = np.column_stack([np.ones(len(y)), offsets]), np.eye(len(y))
    costs = np.r_[np.zeros(design.shape[1]), level * weights, (1 - level) * weights]
    bounds = [(None, None)] * design.shape[1] + [(0, None)] * 2 * len(y)
    return optimize.linprog(
        costs, A_eq=np.c_[design, identity, -identity], b_eq=y, bounds=bounds
    ).x[0]
