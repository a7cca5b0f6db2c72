"""What public functions accept."""

import datetime
from collections.abc import Hashable, Sequence
from typing import TypeAlias

import numpy.typing as npt
from narwhals.typing import IntoDataFrame

Numbers: TypeAlias = npt.ArrayLike
"""A number, or a list, series or array of them. A JAX array may be traced."""

Times: TypeAlias = npt.ArrayLike | Sequence[datetime.date]
"""Numbers, datetimes, or text that spells dates."""

Duration: TypeAlias = npt.ArrayLike | datetime.timedelta
"""Numbers in the curves' unit of time, or timedeltas."""

Ids: TypeAlias = npt.ArrayLike | Sequence[Hashable]
"""A label for each item: numbers, text, dates, or tuples of those."""

Frame: TypeAlias = IntoDataFrame
"""A pandas or Polars dataframe."""

Selector: TypeAlias = int | slice | npt.ArrayLike
"""A position, a slice, a mask or an array of positions."""
