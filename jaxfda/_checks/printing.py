"""How results print their numbers."""

from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._runtime.arrays import known

_MOST_ROWS = 60
_MOST_NUMBERS = 20


def fields_text(result: Any, *names: str) -> str:
    """Some of a result's fields, to four figures. Traced ones can show only their shapes."""
    if known(result) is None:
        return eqx.tree_pformat(result)
    fields = (f"{name}={jax.tree.map(_shown, getattr(result, name))}" for name in names)
    return f"{type(result).__name__}({', '.join(fields)})"


def _shown(value: Any) -> Any:
    """Python's own numbers; or a summary, if there are many."""
    array = np.asarray(value)
    if array.size > _MOST_NUMBERS:
        low, high = (_shown(end.reduce(array, None)) for end in (np.fmin, np.fmax))
        return f"{array.size:,} from {low} to {high}"
    if array.dtype.kind == "M":
        return np.datetime_as_string(array, "auto").tolist()
    return (np.char.mod("%.4g", array).astype(float) if array.dtype.kind == "f" else array).tolist()


def table_text(frame: Any, index: list[str]) -> str:
    """A pandas table to four figures, cut short if it is long."""
    formats = {"p_value": lambda p: "<0.0001" if p < 1e-4 else f"{p:.4f}"}
    return frame.set_index(index).to_string(
        float_format="{:.4g}".format, formatters=formats, max_rows=_MOST_ROWS, min_rows=20
    )
