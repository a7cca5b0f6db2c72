"""Pad arrays to standard sizes, so that similar data sets share their compilations."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from .arrays import AnyArray, as_working, eagerly, host_buffer, on_host

_LARGEST_PADDED = 2**21  # Beyond this many numbers, a padded copy costs more than it saves.


def standard_size(size: int) -> int:
    """Round up to one of four sizes in each doubling."""
    step = max(16, 2 ** max(size.bit_length() - 3, 0))
    return -(-size // step) * step


def padded_length(array: AnyArray, axis: int, length: int = 0) -> int:
    """What to pad an axis to, or what to if it had this `length`.

    Only small concrete arrays on the host are worth padding.
    """
    length = length or array.shape[axis]
    small = array.size // array.shape[axis] * length <= _LARGEST_PADDED
    return standard_size(length) if small and isinstance(on_host(array), np.ndarray) else length


def pad(array: AnyArray, length: int, fill: Any = None, *, axis: int = 0) -> AnyArray:
    """Lengthen an axis with `fill`, or by repeating its last entry."""
    array, present = on_host(array), array.shape[axis]
    if present == length:
        return array
    if isinstance(array, np.ndarray):
        before = (slice(None),) * axis
        result = host_buffer((*array.shape[:axis], length, *array.shape[axis + 1 :]), array.dtype)
        result[*before, :present] = array
        result[*before, present:] = array[*before, -1:] if fill is None else fill
        return result
    widths = [(0, (length - present) * (k == axis)) for k in range(array.ndim)]
    with eagerly(array):
        if fill is None:
            return jnp.pad(array, widths, "edge")
        return jnp.pad(array, widths, constant_values=fill)


def trim(array: AnyArray, length: int, *, axis: int = 0) -> AnyArray:
    """Undo `pad`."""
    if array.shape[axis] == length:
        return on_host(array)
    with eagerly(array):
        return as_working(on_host(array)[*(slice(None),) * axis, :length])
