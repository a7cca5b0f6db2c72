"""Turn users' arguments into arrays, or say what is wrong with them.

Concrete input that is wrong raises. Traced input cannot, so it becomes NaN instead.
"""

import math
import numbers
import unicodedata
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import narwhals.dependencies as frames
import numpy as np
from jaxtyping import Array

from .._runtime.arrays import (
    AnyArray,
    as_working,
    eagerly,
    epsilon,
    float_type,
    is_concrete,
    is_float,
    is_key,
    on_host,
    surely_finite,
    where,
)
from .messages import flagged, listing

Bounds: TypeAlias = tuple[Array, Array] | None

LARGEST_RESULT = 2**30
_INVISIBLE = dict.fromkeys(map(ord, "\0\u200b\u200e\u200f\u2060\ufeff"))


def as_array(value: Any, name: str) -> AnyArray:
    """Any array-like as a NumPy array, or as a JAX array if it is traced or on another device."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, jax.Array):
        return on_host(value)
    if isinstance(value, np.ma.MaskedArray):
        return _unmasked(value)
    if isinstance(value, list | tuple) and _holds_masks(value):
        value = [as_array(part, name) for part in value]
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"`{name}` has rows of different lengths. For ragged curves use `Curves.from_lists`."
        ) from error
    return array


def as_utc_array(value: Any, name: str) -> AnyArray:
    """`as_array`, with pandas' zoned datetimes in UTC, which is far quicker than as objects."""
    zoned = getattr(getattr(value, "dtype", None), "tz", None) is not None
    return value.to_numpy("datetime64[ns]") if zoned else as_array(value, name)


def _holds_masks(rows: list | tuple) -> bool:
    kinds = set(map(type, rows))
    if kinds <= {list, tuple}:
        return any(map(_holds_masks, rows))
    return any(issubclass(kind, np.ma.MaskedArray) for kind in kinds)


def _unmasked(array: np.ma.MaskedArray) -> np.ndarray:
    """Masked entries become missing ones, of whichever kind suits the array."""
    if not np.ma.is_masked(array):
        return np.asarray(array)
    if array.dtype.kind in "mM":
        return np.where(np.ma.getmaskarray(array), np.array("NaT", array.dtype), array.data)
    if array.dtype.kind in "OUT":
        return np.where(np.ma.getmaskarray(array), np.array(None), array.data)
    return np.ma.filled(array.astype(float), np.nan)


def as_numbers(value: Any, name: str) -> AnyArray:
    """Floats at their full precision, with NaN for anything that pandas counts as missing."""
    array = as_array(value, name)
    if is_float(array):
        return array
    if array.dtype.kind in "biu":
        with eagerly(array):
            return array.astype(float)
    if array.dtype.kind not in "OUT":
        raise TypeError(f"`{name}` must hold real numbers, not {array.dtype}.")
    import pandas as pd  # Slow to import, and only text and mixed input need it.

    entries = blanks_as_missing(array.ravel())
    parsed: Any = pd.to_numeric(entries, errors="coerce")
    stray = entries[parsed.isna() & entries.notna()]
    if len(stray):
        raise TypeError(
            f"`{name}` must hold numbers, but has {listing(dict.fromkeys(stray))}. "
            "Correct such entries, or replace them with NaN if they mark missing readings."
        )
    return parsed.to_numpy(float, na_value=np.nan).reshape(array.shape)


def tidy(text: str) -> str:
    """Text as it reads: one spelling of each accent, plain spaces, and nothing invisible."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def tidy_entries(entries: np.ndarray) -> np.ndarray:
    """An array of objects, with text tidied, and None for empty text and whatever is missing."""
    import pandas as pd

    # Text is mostly repeats, so each distinct entry is tidied once. Missing ones have code −1.
    codes, distinct = pd.factorize(entries.ravel().astype(object, copy=False))
    tidied = [(tidy(x) or None) if isinstance(x, str) else x for x in distinct.tolist()]
    return np.fromiter([*tidied, None], object, len(tidied) + 1)[codes].reshape(entries.shape)


def blanks_as_missing(entries: np.ndarray) -> Any:
    """`tidy_entries`, as a pandas series."""
    import pandas as pd

    return pd.Series(tidy_entries(entries), dtype=object)


def is_table(value: Any) -> bool:
    return hasattr(value, "columns") and frames.is_into_dataframe(value)


def require(
    array: AnyArray, valid: Callable[[AnyArray], AnyArray], name: str, rule: str
) -> AnyArray:
    """The array if `valid` holds throughout. `rule` completes the sentence "`name` must be …"."""
    if not is_concrete(array):
        return jnp.where(valid(array), array, jnp.nan)
    known = np.asarray(array)
    if not (right := valid(known)).all():
        wrong = ~right
        where = f" at {listing(np.unique(np.nonzero(wrong)[0]), 'position')}" if known.ndim else ""
        raise ValueError(f"`{name}` must be {rule}, but is {known[wrong].flat[0]:g}{where}.")
    return array


def as_finite(value: Any, name: str) -> AnyArray:
    return require(as_numbers(value, name), lambda x: abs(x) < np.inf, name, "finite")


def without_infinity(value: Any, name: str) -> AnyArray:
    """Numbers, where NaN marks a missing one."""
    array = as_numbers(value, name)
    if surely_finite(array):
        return array
    return require(array, lambda x: abs(x) != np.inf, name, "finite or NaN")


def without_infinite_rows(array: AnyArray, name: str) -> AnyArray:
    """`without_infinity`, for which a traced infinity voids its whole row."""
    if is_concrete(array):
        return without_infinity(array, name)
    return jnp.where(jnp.isinf(array).any(range(1, array.ndim), keepdims=True), jnp.nan, array)


def as_thresholds(value: Any, name: str) -> AnyArray:
    return as_working(require(as_numbers(value, name), lambda u: u == u, name, "a number"))


def as_key(key: Any) -> Array:
    legacy = getattr(key, "dtype", None) == np.uint32 and key.ndim == 1
    if not (legacy or (is_key(key) and key.shape == ())):
        raise TypeError("`key` must be a single JAX random key, such as `jax.random.key(0)`.")
    return key


def as_positive(value: Any, name: str) -> AnyArray:
    array = as_numbers(value, name)
    return require(array, lambda x: (x > 0) & (x < np.inf), name, "positive and finite")


def as_non_negative(value: Any, name: str) -> AnyArray:
    array = as_numbers(value, name)
    return require(array, lambda x: (x >= 0) & (x < np.inf), name, "finite and non-negative")


def as_share(value: Any, name: str) -> AnyArray:
    array = as_numbers(value, name)
    return require(array, lambda x: (x > 0) & (x < 1), name, "strictly between 0 and 1")


def as_levels(value: Any, name: str) -> AnyArray:
    return require(as_numbers(value, name), lambda q: (q >= 0) & (q <= 1), name, "from 0 to 1")


def as_scalar(array: AnyArray, name: str) -> AnyArray:
    if array.size != 1:
        raise ValueError(f"`{name}` must be a single number, but has shape {array.shape}.")
    return array.reshape(())


def one_or_each(array: AnyArray, count: int, name: str, noun: str = "curve") -> AnyArray:
    """Shape `(1,)` for a number that all items share, or `(count,)`."""
    if array.shape not in ((), (1,), (count,)):
        raise ValueError(
            f"`{name}` must be a number or one for each {noun} ({count}), "
            f"but has shape {array.shape}."
        )
    return array.reshape(-1)


def one_each(array: AnyArray, count: int, name: str, noun: str = "curve") -> AnyArray:
    if array.shape != (count,):
        raise ValueError(
            f"`{name}` must have one entry for each {noun} ({count}), but has shape {array.shape}."
        )
    return array


def as_count(value: Any, name: str, least: int = 0, most: float = math.inf) -> int:
    if isinstance(value, jax.Array | np.ndarray) and is_concrete(value) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be a whole number, fixed while tracing, not {value!r}.")
    if not least <= int(value) <= most:
        rule = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"`{name}` must be {rule}, but is {value}.")
    return int(value)


def as_bandwidths(value: Any, count: int, noun: str, *, scalar: bool) -> AnyArray:
    """A bandwidth for each of `count` coordinates, or else a `scalar` for the only one."""
    array = one_or_each(as_positive(value, "bandwidth"), count, "bandwidth", noun)
    return as_working(array.reshape(()) if scalar else array * np.ones(count))


def as_weights(weights: Any, count: int, noun: str = "curve") -> AnyArray:
    """Non-negative weights scaled so that the largest is 1; ones if none are given."""
    if weights is None:
        return np.ones(count, float_type())
    array = one_each(as_non_negative(weights, "weights"), count, "weights", noun)
    if is_concrete(array):
        array = np.asarray(array)
        if not array.any():
            raise ValueError("`weights` are all zero. At least one must be positive.")
    return (array / array.max()).astype(float_type())


def as_bounds(lower: Any, upper: Any) -> Bounds:
    """Both bounds, infinite where one is left out; None if both are."""
    if lower is None and upper is None:
        return None

    def bound(value: Any, name: str, default: float) -> AnyArray:
        return as_scalar(as_thresholds(default if value is None else value, name), name)

    low, high = bound(lower, "lower", -np.inf), bound(upper, "upper", np.inf)
    if is_concrete((low, high)) and float(low) > float(high):
        raise ValueError(f"`lower` ({float(low):g}) must not exceed `upper` ({float(high):g}).")
    return where(low <= high, low, np.nan), high


def check_size(shape: tuple[int, ...], what: str, remedy: str) -> None:
    """Refuse an array too large to be of use, before any work is done."""
    size = math.prod(shape)
    if size > LARGEST_RESULT:
        gibibytes = size * float_type().itemsize / 2**30
        raise ValueError(
            f"{what} would hold {' × '.join(f'{n:,}' for n in shape)} numbers ({gibibytes:,.1f} "
            f"GiB), over the limit of {LARGEST_RESULT:,}. {remedy}"
        )


def check_resolved(rows: AnyArray, name: str, describe: Callable[[np.ndarray], str]) -> None:
    """Refuse rows of values that rounding to the working precision would visibly change."""
    if not isinstance(rows, np.ndarray) or rows.dtype.itemsize <= float_type().itemsize:
        return
    # A few entries of each row show whether it is narrow enough to need a closer look.
    low, high = _inner_range(rows[:, :: max(rows.shape[1] // 8, 1)])
    narrow = flagged(~(high - low > 500 * epsilon() * np.abs(high)) & (high != 0))
    if not len(narrow):
        return
    spreads = high - low
    low, high = _inner_range(rows[narrow])
    spreads[narrow] = high - low
    bulk = (rows[narrow] >= low[:, None]) & (rows[narrow] <= high[:, None])
    with np.errstate(over="ignore", invalid="ignore"):
        lost = np.where(bulk, np.abs(rows[narrow].astype(float_type()) - rows[narrow]), 0).max(1)
    # A curve that barely moves among others that do is, to all purposes, constant.
    scale = np.fmax(high - low, np.median(np.nan_to_num(spreads)))
    blurred = (lost > 1e-3 * scale) & (lost < np.inf) & (high - low > 1e-12 * np.abs(high))
    if len(culprits := flagged(blurred)):
        first = culprits[0]
        raise ValueError(
            f"`{name}` varies by only {high[first] - low[first]:.3g} around {high[first]:.6g} in "
            f"{describe(narrow[culprits])}, which float32 cannot resolve. Subtract the offset, or "
            "enable `jax_enable_x64`."
        )


def _inner_range(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's least and greatest number, but for one at each end if there are plenty."""
    ordered, count = np.sort(rows, 1), (rows == rows).sum(1)
    tail, index = (count >= 8) * 1, np.arange(len(rows))
    return ordered[index, tail], ordered[index, count - 1 - tail]
