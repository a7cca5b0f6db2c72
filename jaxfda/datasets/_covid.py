"""The expectile paper's COVID-19 data."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ._download import Folder, fetch

# In the order of their FIPS codes, which is the census file's.
_STATES = (
    "AL AK AZ AR CA CO CT DE FL GA HI ID IL IN IA KS KY LA ME MD MA MI MN MS MO "
    "MT NE NV NH NJ NM NY NC ND OH OK OR PA RI SC SD TN TX UT VT VA WA WV WI WY"
)
_NOT_STATES = [11, 72]  # The District of Columbia and Puerto Rico.
_CHECKSUM = "f3fdea195173d152a060a3e87d979de4f8b21a82e2e7394b906121f5807eef09"


class CovidTracking(NamedTuple):
    """Panels with a row for each of the 50 states and a column for each day. NaN is unreported."""

    states: np.ndarray
    """Postal codes."""
    dates: np.ndarray
    new_cases: np.ndarray
    """`positiveIncrease`, as published: corrections make a few negative."""
    hospitalised: np.ndarray
    """`hospitalizedCurrently`: patients in hospital that day."""
    sites: np.ndarray
    """The latitude and longitude of each state's centre of population."""
    population: np.ndarray


def covid_tracking(folder: Folder = None) -> CovidTracking:
    """Daily COVID-19 cases and hospital patients in the US states, 4 March 2020 to 7 March 2021.

    With 30-day curves the first response falls on 3 April 2020, as in the expectile paper. The
    counts are from The COVID Tracking Project at The Atlantic (CC BY 4.0), and the centres of
    population from the US Census Bureau.

    Args:
        folder: A folder that holds `all-states-history.csv` and `CenPop2020_Mean_ST.txt`. By
            default `$JAXFDA_DATA`; if that is unset, the files are downloaded once and cached.
    """
    import pandas as pd

    states = np.array(_STATES.split())
    dates = np.arange("2020-03-04", "2021-03-08", dtype="datetime64[D]")
    cases, patients = _panels(fetch("all-states-history.csv", folder), states, dates)
    census = pd.read_csv(fetch("CenPop2020_Mean_ST.txt", folder), encoding="utf-8-sig")
    census = census.set_index("STATEFP").drop(_NOT_STATES).sort_index()
    sites, population = np.array(census[["LATITUDE", "LONGITUDE"]]), np.array(census["POPULATION"])
    return CovidTracking(states, dates, cases, patients, sites, population)


def _panels(path: Path, states: np.ndarray, dates: np.ndarray) -> list[np.ndarray]:
    """New cases and hospital patients, checked against the published numbers."""
    import pandas as pd

    refusal = (
        f"{path} is not the published table: the checksum of its numbers differs. Delete it and "
        "download it again; or put a good copy in a folder, and pass that as `folder`."
    )
    try:
        history = pd.read_csv(path, parse_dates=["date"])
        panels = [
            history.pivot(index="state", columns="date", values=name)
            .reindex(index=states, columns=dates)
            .to_numpy(float)
            for name in ("positiveIncrease", "hospitalizedCurrently")
        ]
    except (KeyError, ValueError) as error:
        raise ValueError(refusal) from error
    if (
        hashlib.sha256(np.nan_to_num(panels, nan=0.5).astype("<f8").tobytes()).hexdigest()
        != _CHECKSUM
    ):
        raise ValueError(refusal)
    return panels
