"""Learn d and α of the expectile paper's eq. 6, on one set of curves or on several predictors."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jaxtyping import Array, Float

from .._checks.arguments import as_count
from .._data.sample import Sample
from .._math.arithmetic import ratio, root, weighted_mean
from .._runtime.arrays import AnyArray, epsilon, float_type
from .._runtime.compiling import compiled
from .._runtime.precise import Precise
from .._runtime.sizes import pad
from .._runtime.tracing import Traced
from .features import Standard
from .metrics import Embedding, L2Metric, Metric, PCAMetric, learn_embedding
from .neighbours import Geometry
from .predictors import Inputs

_MOST_SLOPES = 12


class Layout(eqx.Module):
    """Lays an observation's predictors end to end, as the one curve that a `Geometry` sees."""

    widths: tuple[int, ...] = eqx.field(static=True)
    """What each set of curves is padded to."""
    gains: Float[Array, " N"] | None = None
    """With several predictors, these give each a mean squared distance of 1 from its mean."""

    def joined(self, inputs: Inputs) -> Float[AnyArray, "n N"]:
        inputs = self.padded(inputs)
        return inputs.curves[0] if self.gains is None else _joined(inputs, self.gains)

    def padded(self, inputs: Inputs) -> Inputs:
        pairs = zip(inputs.curves, self.widths, strict=True)
        return inputs._replace(curves=tuple(pad(x, width, 0, axis=1) for x, width in pairs))


@compiled
def _joined(inputs: Inputs, gains: Array) -> Array:
    return jnp.hstack(inputs.blocks) * gains[None]


def learn_geometry(
    grids: list[Precise], inputs: Inputs, sample: Sample, metric: Any, locating: Any, slopes: Any
) -> tuple[Geometry, Layout]:
    built_in = metric is None or isinstance(metric, Metric)
    functions = (
        _traced(None if built_in else metric, "metric", grids[0]),
        _traced(locating, "locating", grids[0]),
    )
    # A user's metric has no axes of its own, so slopes follow those of L².
    metric = (metric or PCAMetric()) if built_in else L2Metric()
    # Users' own functions must see the curves as they are.
    widths = [metric.width(x) for x in inputs.curves]
    layout = Layout((grids[0].shape[0],) if any(functions) else tuple(widths))
    if any(functions) and len(inputs.blocks) > 1:
        raise ValueError(
            "A function as `metric` or `locating` compares single curves, so it cannot be used "
            "with `covariates` or with several sets of `curves`."
        )
    slopes = as_count(1 if slopes is None else slopes, "slopes", 0, _MOST_SLOPES)
    inputs, used = layout.padded(inputs), sample.weights > 0
    pairs = zip(grids, inputs.curves, strict=True)
    embeddings = [learn_embedding(metric, grid, values, used, slopes) for grid, values in pairs]
    if len(inputs.blocks) == 1:
        return Geometry(embeddings[0], *functions), layout
    embedding, gains = _side_by_side(embeddings, inputs, used * 1.0, sloped=slopes > 0)
    if embedding.axes.shape[1] > _MOST_SLOPES:
        raise ValueError(
            f"The curves and `covariates` need {embedding.axes.shape[1]} slopes, over the limit of "
            f"{_MOST_SLOPES}. Lower `slopes`, or use the automatic fit."
        )
    return Geometry(embedding, None, None), Layout(layout.widths, gains)


@compiled
def _side_by_side(
    embeddings: list[Embedding], inputs: Inputs, weights: Array, *, sloped: bool
) -> tuple[Embedding, Array]:
    """Squared distances add. Each covariate counts as much as a set of curves, and has a slope."""
    columns = [] if inputs.covariates is None else list(inputs.covariates.T[:, :, None])
    axis = jnp.ones((1, int(sloped)))
    column = Embedding(jnp.zeros(1), jnp.ones(1), axis, 4 * epsilon() * axis[0])
    embeddings = embeddings + [column] * len(columns)

    def gain(embedding: Embedding, values: Array) -> Array:
        points = embedding.coordinates(values)
        shares = weights * jax.lax.stop_gradient(Standard.of(values, weights)[1])
        squares = jnp.sum((points - weighted_mean(points, shares)[None]) ** 2, 1)
        return jnp.full(values.shape[1], ratio(1, root(weighted_mean(squares, shares))))

    gains = jnp.concatenate(list(map(gain, embeddings, [*inputs.curves, *columns])))
    origins, transforms, axes, resolutions = zip(*embeddings, strict=True)
    matrices = (jnp.diag(x) if x.ndim == 1 else x for x in transforms)
    blocks = jax.scipy.linalg.block_diag(*matrices), jax.scipy.linalg.block_diag(*axes)
    return Embedding(jnp.concatenate(origins) * gains, *blocks, jnp.concatenate(resolutions)), gains


def _traced(function: Any, name: str, grid: Precise) -> Traced | None:
    if function is None:
        return None
    if isinstance(function, type) or not callable(function):
        raise TypeError(
            f"`{name}` must be a function of two curves' "
            f"values{', or a metric such as `PCAMetric()`' * (name == 'metric')}."
        )
    curve = jax.ShapeDtypeStruct(grid.shape, float_type())
    return Traced.with_derivatives(functools.partial(_as_floats, function), curve, curve)


def _as_floats(function: Any, a: Array, b: Array) -> Array:
    return jnp.asarray(function(a, b), float)
