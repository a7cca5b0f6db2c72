"""Pad arrays to standard sizes, so that similar data sets share their compilations."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from .arrays import AnyArray, eagerly, host_buffer, is_concrete, namespace, own, view
from .checks import as_non_negative, one_each

_LARGEST_PADDED = 2**21  # Beyond this many numbers, a padded copy costs more than it saves.


def bucket(size: int) -> int:
    """Round up to one of four sizes in each doubling, so similar inputs share a compilation."""
    step = max(16, 2 ** max(size.bit_length() - 3, 0))
    return -(-size // step) * step


def worth_padding(numbers: int) -> bool:
    return numbers <= _LARGEST_PADDED


def padded_length(array: AnyArray, axis: int) -> int:
    """The length to pad an axis to. Only small concrete arrays on the host are worth padding."""
    length = array.shape[axis]
    worthwhile = isinstance(view(array), np.ndarray) and worth_padding(array.size)
    return bucket(length) if worthwhile else length


def pad(array: AnyArray, length: int, fill: Any = None, *, axis: int = 0) -> AnyArray:
    """Lengthen an axis with `fill`, or by repeating its last entry."""
    present = array.shape[axis]
    if present == length:
        return array
    array = view(array)
    before = (slice(None),) * (axis % array.ndim)
    if isinstance(array, np.ndarray):
        shape = list(array.shape)
        shape[axis] = length
        result = host_buffer(tuple(shape), array.dtype)
        result[*before, :present] = array
        result[*before, present:] = array[*before, -1:] if fill is None else fill
        return result
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, length - present)
    with eagerly(array):
        return (
            jnp.pad(array, widths, "edge")
            if fill is None
            else jnp.pad(array, widths, constant_values=fill)
        )


def trim(array: AnyArray, length: int, *, axis: int = 0) -> AnyArray:
    """Undo `pad`. On the CPU the result may be a NumPy array, ready for `adopt`."""
    if array.shape[axis] == length:
        return array
    with eagerly(array):
        return own(view(array)[*(slice(None),) * (axis % array.ndim), :length])


def blanked(arrays: Sequence[AnyArray], empty: Bool[AnyArray, " n"], length: int) -> list[AnyArray]:
    """Training arrays padded to `length` rows, with zeros in the padding and in `empty` rows."""
    if not is_concrete(empty) or np.any(np.asarray(empty)):
        with eagerly((arrays, empty)):
            arrays, empty = [view(array) for array in arrays], view(empty)
            xp = namespace(empty, *arrays)
            arrays = [xp.where(empty.reshape(-1, *[1] * (x.ndim - 1)), 0, x) for x in arrays]
    return [pad(array, length, 0) for array in arrays]


def has_nan(array: AnyArray) -> Bool[AnyArray, " n"]:
    """Whether each row holds a NaN."""
    with eagerly(array):
        array = view(array)
        return (array != array).reshape(len(array), -1).any(1)


def as_new_weights(weights: Any, usable: AnyArray, count: int) -> AnyArray:
    """A user's weights for a fit's `count` rows, padded, and zero wherever `usable` is."""
    weights = one_each(as_non_negative(weights, "weights"), count, "weights")
    with eagerly((weights, usable)):
        return own(view(pad(weights, len(usable), 0)) * (view(usable) > 0))
