"""The vectorised stand-ins for sorting and searching, against NumPy's."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_array_equal

from jaxfda._math import ordering, selection
from jaxfda._runtime import primitives


@pytest.mark.parametrize("length", [2, 37, 128])
def test_sorting_under_any_nesting_of_vmap(rng, tolerance, length):
    values = rng.choice([*rng.normal(size=60), 0, np.inf, -np.inf], (5, 8, length))
    values = jax.numpy.asarray(values)
    nested = jax.vmap(jax.vmap(primitives.sort), 1, 1)
    assert_array_equal(jax.jit(nested)(values), np.sort(values))


@jax.jit
def lookups(mask):
    return ordering.positions(mask), ordering.latest(mask), selection.pick(mask, 20)


@given(st.sampled_from([1, 53, 600]).flatmap(lambda length: arrays(bool, length)))
def test_positions_of_a_mask(mask):
    positions, latest, (picked, count) = jax.device_get(lookups(mask))
    where = np.flatnonzero(mask)
    assert_array_equal(positions, np.r_[where, [len(mask)] * (len(mask) - len(where))])
    if len(where):
        assert_array_equal(latest, where[np.maximum(mask.cumsum() - 1, 0)])
    found = min(len(where), 20)
    assert count == len(where) and (picked[found:] == len(mask)).all()
    assert len(set(picked[:found]) & set(where)) == found


count_below = jax.jit(ordering.count_below)


@given(
    st.sampled_from([1, 15, 16, 300]).flatmap(
        lambda length: arrays(np.float32, length, elements=st.integers(0, 40), fill=st.nothing())
    )
)
def test_counting_what_lies_below(entries):
    ordered, values = np.sort(entries), np.arange(-1, 42, 0.5, np.float32)
    assert_array_equal(count_below(ordered, values), np.searchsorted(ordered, values))
