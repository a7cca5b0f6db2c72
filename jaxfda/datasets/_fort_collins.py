"""The temperatures that ship with the package."""

from importlib import resources
from typing import NamedTuple

import numpy as np

from .._data.curves import Curves


class FortCollins(NamedTuple):
    """One curve for each summer, in °F, at days 0 (1 June) to 91 (31 August). Ids are the years."""

    year: np.ndarray
    maximum: Curves
    minimum: Curves
    average: Curves
    """The mean of the day's maximum and minimum."""


def fort_collins() -> FortCollins:
    """Daily summer temperatures at Fort Collins, Colorado, 1900 to 1999. Needs no download.

    Recorded by the Colorado Climate Center, Colorado State University, and taken from `FCwx` in
    the R package extRemes (Gilleland and Katz 2016, doi:10.18637/jss.v072.i08).

    Examples:
        >>> fda.datasets.fort_collins().maximum
        Curves(100 curves of up to 92 readings, times 0 to 91 days)
    """
    with (resources.files("jaxfda.datasets") / "fort_collins.txt").open() as file:
        table = np.loadtxt(file)
    year, (maximum, minimum) = table[:, 0].astype(int), np.split(table[:, 1:], 2, axis=1)
    temperatures = maximum, minimum, (maximum + minimum) / 2
    return FortCollins(
        year, *(Curves.from_grid(x, ids=year, time_unit="days") for x in temperatures)
    )
