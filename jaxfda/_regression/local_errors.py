"""The law of the standardised error Z near a curve, which gives the automatic fit its tail.

All held-out errors together give a law with extreme-value tails. Near a curve, its cells are
reweighted by how often the neighbours' errors fell in each.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._math.arithmetic import contract, ratio
from .._math.kernels import Kernel
from .._runtime.arrays import as_working
from .extremes import LOG_ODDS, ExtendedLaw
from .location_scale import squared_gaps
from .losses import Level, rearranged
from .newton import fit_expectile
from .problem import Problem

_EDGES = np.linspace(-4.5, 4.5, 13)  # Of the cells, in log odds.
_CHANCES = np.diff(1 / (1 + np.exp(-_EDGES)), prepend=0, append=1)
_PRIOR_ROWS = 20  # The overall law counts as so many neighbours.
_NODES = np.linspace(-14, 14, 141)  # For integrals over the log odds.


class Errors(NamedTuple):
    law: ExtendedLaw
    places: Float[Array, "n d"]
    """Each training curve, in the space in which neighbours are found."""
    cells: Float[Array, "n 14"]
    """Which cell its error fell in. One close to an edge is shared, so that nothing jumps."""

    @staticmethod
    def of(errors: Float[Array, " n"], weights: Array, places: Array) -> "Errors":
        law = ExtendedLaw.of_sample(errors, weights)
        log_odds = jnp.interp(errors, law.quantiles, as_working(LOG_ODDS))
        below = jnp.clip((_EDGES[None] - log_odds[:, None]) / 0.3 + 0.5, 0, 1)
        return Errors(law, places, jnp.diff(below, prepend=0.0, append=1.0))

    def near(
        self, place: Array, weights: Array, bandwidths: Float[Array, " c"], kernel: Kernel
    ) -> Float[Array, "c 13"]:
        """The local log odds of falling below each edge."""
        squared = jnp.maximum(squared_gaps(place[None], self.places), 0)
        near = kernel.of_square(squared * (bandwidths**-2)[:, None]) * weights[None]
        counts = contract("cn,nk->ck", near, self.cells) + _PRIOR_ROWS * _CHANCES[None]
        below = np.tri(len(_EDGES), len(_CHANCES))
        return jnp.log(ratio(*(contract("ck,ek->ce", counts, side) for side in (below, 1 - below))))

    def quantiles(self, local: Float[Array, " 13"], log_odds: Float[Array, " m"]) -> Array:
        """The overall law's quantiles, at the levels to which the local cells move these."""
        passed = (log_odds[None] - local[:-1, None]) * (1 / jnp.diff(local))[:, None]
        within = _EDGES[0] + (_EDGES[1] - _EDGES[0]) * jnp.clip(passed, 0, 1).sum(0)
        return self.law.at(within + log_odds - jnp.clip(log_odds, local[0], local[-1]))

    def tails(
        self, local: Float[Array, " 13"], levels: Level, quantile: bool, optimizer: Any
    ) -> tuple[Float[Array, " m"], Bool[Array, " m"]]:
        """The local law's quantile or expectile at each level, and whether its solve converged."""
        if quantile:
            found = self.quantiles(local, levels.log_odds())
            return found, jnp.ones(found.shape, bool)
        values = self.quantiles(local, jnp.asarray(as_working(_NODES)))
        problem = Problem.of_constant(values, jnp.asarray(1 / np.cosh(_NODES / 2) ** 2))
        found, converged = jax.lax.map(lambda p: fit_expectile(problem, p, optimizer), levels)
        return rearranged(found, levels), converged
