"""The rivals: a few vectorised lines of NumPy and SciPy for each case, and the libraries.

Each keeps its input's precision, and handles only the case at hand.
"""

import numpy as np
from scipy import optimize
from scipy.spatial import distance


def hat_matrix(x, at, bandwidth, dtype):
    offsets = ((x - at[:, None]) / bandwidth).astype(dtype)
    kernel = np.maximum(1 - offsets * offsets, 0)
    tilted = kernel * offsets
    weights = kernel * np.einsum("ij,ij->i", tilted, offsets)[:, None]
    weights -= tilted * tilted.sum(1, keepdims=True)
    return weights / weights.sum(1, keepdims=True)


def smooth(values, times, grid, bandwidth):
    return values @ hat_matrix(times, grid, bandwidth, values.dtype).T


def project(rows):
    for index in np.flatnonzero((np.diff(rows) < 0).any(1)):
        rows[index] = optimize.isotonic_regression(rows[index]).x
    return rows


def global_frechet(x, quantiles, new):
    design, new = (np.column_stack([np.ones(len(a)), a]).astype(quantiles.dtype) for a in (x, new))
    return project(new @ np.linalg.solve(design.T @ design, design.T @ quantiles))


def least_held_out_error(x, quantiles):
    """Brent's method on the leave-one-out error, which finds one local minimum."""

    def error(log_bandwidth):
        hat = hat_matrix(x, x, np.exp(log_bandwidth), quantiles.dtype)
        own = np.diag(hat)[:, None]
        return float(
            np.mean((project((hat @ quantiles - own * quantiles) / (1 - own)) - quantiles) ** 2)
        )

    return optimize.minimize_scalar(error, bounds=np.log([0.02, 8]), options={"xatol": 1e-3}).fun


def quantiles(values, count=200):
    """By sorting the readings, which only approximates the curve that joins them."""
    place = (np.arange(count) + 0.5) / count * values.shape[1] - 0.5
    low, share = place.astype(int), (place % 1).astype(values.dtype)
    ordered = np.sort(values)
    return ordered[:, low] * (1 - share) + ordered[:, low + 1] * share


def nearest(points, queries, count):
    squared = (queries**2).sum(1)[:, None] + (points**2).sum(1) - 2 * queries @ points.T
    index = np.argpartition(squared, count - 1)[:, :count]
    return index, np.take_along_axis(squared, index, 1)


def neighbour_errors(points, y, candidates):
    """Leave-one-out errors of local constant fits, for every k at once by prefix sums."""
    index, squared = nearest(points, points, max(candidates) + 1)
    order = np.argsort(squared)[:, 1:]
    squared, near = np.take_along_axis(squared, order, 1), y[np.take_along_axis(index, order, 1)]
    last = np.array(candidates) - 1
    a, b, c = (x.cumsum(1)[:, last] for x in (near, near * squared, squared))
    fitted = (a - b / squared[:, last]) / (last + 1 - c / squared[:, last])
    return ((fitted - y[:, None]) ** 2).mean(0)


def trapezoid_roots(length):
    return np.sqrt(np.r_[0.5, np.ones(length - 2), 0.5])


def local_problems(curves, y, new, count):
    """Offsets along the first principal axis, responses and weights, for each new curve."""
    roots, mean = trapezoid_roots(curves.shape[1]).astype(curves.dtype), curves.mean(0)
    centred = (curves - mean) * roots
    axes = np.linalg.eigh(centred.T @ centred)[1][:, :-4:-1]
    scores, queries = centred @ axes, (new - mean) * roots @ axes
    index, squared = nearest(scores, queries, count)
    return scores[index, 0] - queries[:, :1], y[index], 1 - squared / squared.max(1, keepdims=True)


def local_expectiles(offsets, y, kernel, level):
    above, weights = None, kernel
    for _ in range(50):
        tilted = weights * offsets
        s0, s1 = weights.sum(1), tilted.sum(1)
        s2, t0, t1 = (
            np.einsum("ij,ij->i", *x) for x in ((tilted, offsets), (weights, y), (tilted, y))
        )
        slope = (s0 * t1 - s1 * t0) / (s0 * s2 - s1 * s1)
        intercept = (t0 - slope * s1) / s0
        before, above = above, y > intercept[:, None] + slope[:, None] * offsets
        if np.array_equal(before, above):
            break
        weights = kernel * (1 - level + above * y.dtype.type(2 * level - 1))
    return intercept


def spatial_error(sites, y, bandwidth):
    kernel = np.exp(-0.5 * distance.cdist(sites / bandwidth, sites / bandwidth, "sqeuclidean"))
    np.fill_diagonal(kernel, 0)
    return np.mean((y - kernel @ y / kernel.sum(1)) ** 2)


def spatial_bandwidth(sites, y):
    start = np.log(sites.std(0) * len(y) ** (-1 / 6))
    return np.exp(optimize.minimize(lambda logs: spatial_error(sites, y, np.exp(logs)), start).x)


def table_cell(replicates, dtype):
    """Setting I with 200 curves of 500 readings, noise 1 and half-width 10/N."""
    rng, times = np.random.default_rng(0), np.linspace(0, 1, 500)
    waves = list(zip([np.sin, np.cos] * 4, [1, 1, 2, 3, 4, 5, 6, 7], strict=True))

    def shapes(angle):
        mean = 20 + 2 * np.sin(angle) + np.sin(2 * angle) + 0.5 * np.cos(3 * angle)
        modes = [np.sqrt(8 / k) * wave(cycles * angle) for k, (wave, cycles) in enumerate(waves, 1)]
        return mean.astype(dtype), np.array(modes, dtype)

    grids = shapes(2 * np.pi * times), shapes(2 * np.pi * np.linspace(0, 1, 1001))
    deviation = np.sqrt(1.5 + np.sin(4 * np.pi * times)).astype(dtype)
    hat, squares = hat_matrix(times, times, 0.02, dtype), []
    for _ in range(replicates):
        scores = rng.standard_normal((200, 8), dtype)
        latent, truth = (np.log1p(np.exp(mean + scores @ modes)) for mean, modes in grids)
        observed = latent + deviation * rng.standard_normal((200, 500), dtype)
        squares.append(np.mean((quantiles(observed @ hat.T) - quantiles(truth)) ** 2))
    return np.sqrt(np.mean(squares))


def skfda_smooth(values, times, grid, bandwidth):
    from skfda import FDataGrid
    from skfda.misc import hat_matrix, kernels
    from skfda.preprocessing.smoothing import KernelSmoother

    estimator = hat_matrix.LocalLinearRegressionHatMatrix(
        bandwidth=bandwidth, kernel=kernels.epanechnikov
    )
    smoother = KernelSmoother(estimator, output_points=grid)
    return smoother.fit_transform(FDataGrid(values, times, domain_range=(0, 1))).data_matrix[..., 0]


def skfda_neighbour_errors(points, y, candidates):
    """Its distances are taken once and reused for every k, which is its quickest route."""
    from skfda import FDataGrid
    from skfda.misc import hat_matrix, kernels, metrics

    distances = metrics.PairwiseMetric(metrics.l2_distance)(
        FDataGrid(points, np.arange(points.shape[1]))
    )
    np.fill_diagonal(distances, 1e9)
    estimators = (
        hat_matrix.KNeighborsHatMatrix(n_neighbors=k, kernel=kernels.epanechnikov)
        for k in candidates
    )
    return np.array(
        [
            np.mean((estimator(delta_x=distances, X_train=None, X=None) @ y - y) ** 2)
            for estimator in estimators
        ]
    )


def statsmodels_quantiles(offsets, y, kernel, level):
    from statsmodels.regression.quantile_regression import QuantReg

    models = (
        QuantReg(w * v, np.column_stack([w, w * a]))
        for a, v, w in zip(offsets, y, kernel, strict=True)
    )
    return np.array([model.fit(level).params[0] for model in models])


def statsmodels_bandwidth(sites, y):
    from statsmodels.nonparametric.kernel_regression import KernelReg

    return np.abs(KernelReg(y, sites, "cc", reg_type="lc", bw="cv_ls").bw)
