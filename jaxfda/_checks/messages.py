"""Say which items are at fault. Nothing can be said of traced ones, which become NaN instead."""

import contextlib
import datetime
import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from .._runtime.arrays import AnyArray, eagerly, is_concrete, on_host

# Equinox stands between a user and the methods of our results.
_PACKAGES = str(Path(__file__).parent.parent), str(Path(eqx.__file__).parent)


class JaxfdaWarning(UserWarning):
    """A result is usable, but part of it is NaN or needs a second look."""


def warn(message: str) -> None:
    """Warn at the user's own line, however deep in the library the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, JaxfdaWarning, stacklevel=level)


@contextlib.contextmanager
def renaming(name: str, users_name: str) -> Iterator[None]:
    """Errors about an argument call it what the user did."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if error.args and isinstance(error.args[0], str):
            error.args = error.args[0].replace(f"`{name}`", f"`{users_name}`"), *error.args[1:]
        raise


def listing(items: Iterable[Any], noun: str = "") -> str:
    """Name the first few items: `curves 'a', 'b' and 3 more`."""
    items = list(items)
    shown = ", ".join(repr(_plain(x)) for x in items[:5])
    more = f" and {len(items) - 5} more" if len(items) > 5 else ""
    return f"{noun}{'s' if noun and len(items) > 1 else ''} {shown}{more}".strip()


def _plain(item: Any) -> Any:
    """An id as a user would write it."""
    if isinstance(item, tuple):
        return tuple(map(_plain, item))
    if isinstance(item, np.datetime64 | datetime.date):
        return re.sub(r"[T ]00:00:00(\.0+)?$", "", str(item))
    return item.item() if isinstance(item, np.generic) else item


def flagged(mask: AnyArray) -> np.ndarray:
    """The positions to name in a message: none while tracing, when they cannot be known."""
    return np.flatnonzero(np.asarray(mask)) if is_concrete(mask) else np.empty(0, int)


def has_nan(array: AnyArray) -> Bool[AnyArray, " n"]:
    """Whether each row holds a NaN."""
    with eagerly(array):
        return (on_host(array) != on_host(array)).reshape(len(array), -1).any(1)


def missing(array: AnyArray) -> np.ndarray:
    """The rows that are known to hold a NaN."""
    suspect = is_concrete(array) and np.isnan(np.asarray(array)).any()
    return flagged(has_nan(array)) if suspect else np.empty(0, int)


def refuse(rows: AnyArray, wrong: AnyArray, explain: Callable[[np.ndarray], str]) -> AnyArray:
    """The rows, if none is wrong. `explain` is given the positions of those that are."""
    if not is_concrete(wrong):
        return jnp.where(wrong.reshape(-1, *[1] * (rows.ndim - 1)), jnp.nan, rows)
    if len(culprits := flagged(np.broadcast_to(wrong, len(rows)))):
        raise ValueError(explain(culprits))
    return rows
