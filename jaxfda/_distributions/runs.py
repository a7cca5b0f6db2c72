"""Find one curve's runs above a level, and join them into spells."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._runtime.primitives import at, bin_sums, running_count, shifted
from .segments import Segments, share_above
from .transform import Timeline


class Rules(NamedTuple):
    """The arguments of `spells`. Those left out are None, and then cost nothing."""

    min_length: Float[Array, ""]
    min_break: Float[Array, ""] | None
    onset: Float[Array, ""] | None


class Found(NamedTuple):
    lengths: Float[Array, " K"]
    """Of the spells in order, with zeros among them."""
    member: Int[Array, " K"]
    """The place in `lengths` of the spell in which each segment ends or lies, or −1."""
    inside: Float[Array, " K"]
    """Each segment's time beyond the level."""
    within: Bool[Array, " K"]
    """Whether the reading that ends each segment is in a spell."""


def oriented(row: Timeline, u: Array, below: bool) -> tuple[Segments, Array]:
    """A curve's segments and a level, turned over if the spells are `below`."""
    sign = -1 if below else 1
    return jax.tree.map(jnp.nan_to_num, row.law.segments()).scaled(sign), sign * u


def find_spells(row: Timeline, u: Array, rules: Rules, below: bool, strict: bool) -> Found:
    segments, u = oriented(row, u, below)
    breaks = row.sampling.breaks(row.law.linear)
    above = segments.end > u if strict else segments.end >= u
    begins = above & (breaks | ~shifted(above, 1, True))
    run, inside = running_count(begins) - 1, segments.weights * share_above(segments, u, strict)
    (lengths,) = bin_sums(jnp.maximum(run, 0), [inside])

    def reaches(length: Array, least: Array) -> Array:
        """A shortfall that the clock's jitter explains is forgiven."""
        return length >= least * (1 - 1e-5) - jnp.minimum(2 * row.sampling.jitter, 0.02 * least)

    member, paused = jnp.where(above | (inside > 0), run, -1), jnp.zeros_like(above)
    if rules.min_break is not None:
        # Each run that takes any time gathers the break before it. Unobserved time is never joined.
        real, outside = lengths > 0, jnp.where(breaks, jnp.inf, segments.weights - inside)
        earlier = running_count(real) - real
        following = jnp.minimum(run + ~begins, len(run) - 1)
        pause = at(bin_sums(at(earlier, following), [outside])[0], earlier)
        joined = ~reaches(pause, rules.min_break) & (earlier < real.sum())
        if rules.onset is not None:
            long = real & reaches(lengths, rules.onset)
            seen = running_count(long) - long
            joined &= seen > jax.lax.cummax(jnp.where(joined, 0, seen))
            real &= long | joined
        spell = jnp.where(real | joined, running_count(real & ~joined) - 1, -1)
        joining = jnp.where(joined & real, pause, 0)
        (lengths,) = bin_sums(jnp.maximum(spell, 0), [jnp.where(real, lengths, 0) + joining])
        paused = ~above & at(joined, following)
        member = jnp.where(paused, at(spell, following), jnp.where(member < 0, -1, at(spell, run)))
    lengths = jnp.where(reaches(lengths, rules.min_length), lengths, 0)
    member = jnp.where((member >= 0) & (at(lengths, member) > 0), member, -1)
    return Found(lengths, member, inside, (member >= 0) & (above | paused))
