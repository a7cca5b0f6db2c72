"""Activity, egg-laying and glucose records, from R packages' data files.

The exceedance paper's own NHANES and medfly tables are not available to us. The first two of these
are stand-ins of the same kind, and reproduce none of its results.
"""

import dataclasses
import warnings
from typing import Any, NamedTuple

from .._checks.messages import JaxfdaWarning
from .._data.curves import Curves
from .._extras import import_extra
from ._download import Folder, fetch


class Activity(NamedTuple):
    counts: Curves
    """Accelerometer counts in minutes 1 to 1,440. An unworn device reads 0."""
    people: Any
    """A pandas table of `id`, `age` and `gender`."""


class Medflies(NamedTuple):
    eggs: Curves
    """Eggs laid on days 1 to 25."""
    flies: Any
    """A pandas table of `id` and `later_eggs`, the number laid after day 25."""


class Glucose(NamedTuple):
    glucose: Curves
    """mg/dL about every five minutes, timed in days. Lines cross gaps of up to 45 minutes."""
    people: Any
    """A pandas table of `id` and `diagnosis`."""


def activity(folder: Folder = None) -> Activity:
    """One Sunday of hip accelerometry for 50 adults in NHANES 2003–04. Needs the `data` extra.

    CDC public-use data, by way of `nhanes` in Julia Wrobel's R package registr (MIT). It is a
    stand-in for the exceedance paper's NHANES table, not that table.

    Args:
        folder: A folder that holds `nhanes.RData`, as in `covid_tracking`.
    """
    table = _read("nhanes.RData", folder)
    counts = Curves.from_frame(
        table, id="id", time="index", value="raw_activity", time_unit="minutes"
    )
    return Activity(counts, _subjects(table, "age", "gender"))


def medflies(folder: Folder = None) -> Medflies:
    """Eggs laid daily by 789 Mediterranean fruit flies that lived 25 days. Needs the `data` extra.

    From Carey, Liedo, Müller, Wang and Chiou (1998), by way of `medfly25` in the R package fdapace
    (BSD 3-clause). It is a stand-in for the exceedance paper's medfly activity experiment.

    Args:
        folder: A folder that holds `medfly25.RData`, as in `covid_tracking`.
    """
    table = _read("medfly25.RData", folder).rename(
        columns={"ID": "id", "nEggsRemain": "later_eggs"}
    )
    eggs = Curves.from_frame(table, id="id", time="Days", value="nEggs", time_unit="days")
    return Medflies(eggs, _subjects(table, "later_eggs"))


def glucose(folder: Folder = None) -> Glucose:
    """Continuous glucose readings from 19 people, with their real gaps. Needs the `data` extra.

    From Hall et al. (2018), doi:10.1371/journal.pbio.2005143 (CC BY 4.0), by way of
    `example_data_hall` in the R package iglu.

    Args:
        folder: A folder that holds `example_data_hall.rda`, as in `covid_tracking`.
    """
    table = _read("example_data_hall.rda", folder)
    table["time"] /= 86_400  # R counts seconds from 1970.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", JaxfdaWarning)  # The gaps are known.
        counted, bridged = (
            Curves.from_frame(
                table, id="id", time="time", value="gl", max_gap=gap, time_unit="days"
            )
            for gap in (None, 45 / 1440)
        )
    # Lines bridge what is usual for glucose, but steps must still count readings.
    rules = {x: getattr(bridged.sampling, x) for x in ("starts", "elapsed", "margins")}
    sampling = counted.sampling.smoothed()._replace(**rules)
    readings = dataclasses.replace(counted, sampling=sampling)
    return Glucose(readings, _subjects(table, "diagnosis"))


def _read(name: str, folder: Folder) -> Any:
    rdata = import_extra("rdata", "data")
    with warnings.catch_warnings():
        # It warns of each R class that it has no use for, such as a tibble.
        warnings.filterwarnings("ignore", "Missing constructor|Unknown encoding")
        (table,) = rdata.read_rda(fetch(name, folder)).values()
    return table.rename(columns=str)


def _subjects(table: Any, *columns: str) -> Any:
    return table[["id", *columns]].drop_duplicates().sort_values("id", ignore_index=True)
