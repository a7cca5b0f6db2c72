"""Fetch upstream files once, with checksums."""

import os
from pathlib import Path

# Each file's address and SHA-256.
_FILES = {
    "all-states-history.csv": (
        "https://covidtracking.com/data/download/all-states-history.csv",
        None,  # `covid_tracking` checks its table, since the bytes of a live export may vary.
    ),
    "CenPop2020_Mean_ST.txt": (
        "https://www2.census.gov/geo/docs/reference/cenpop2020/CenPop2020_Mean_ST.txt",
        "af37e0d68c617f417ef805a94c07cbb0f788863e3cc4db21a3b35f28766f2f06",
    ),
    "nhanes.RData": (
        "https://raw.githubusercontent.com/cran/registr/2.2.1/data/nhanes.RData",
        "da6c26e5b64e02a7493d962b6186d00535b5af4de877039caa69fe724b45bfa4",
    ),
    "medfly25.RData": (
        "https://raw.githubusercontent.com/cran/fdapace/0.6.0/data/medfly25.RData",
        "2307e819d22a947d38f93c52dea64bb56f519cbb9226e2c8a8531c13b825242f",
    ),
    "example_data_hall.rda": (
        "https://raw.githubusercontent.com/cran/iglu/4.2.2/data/example_data_hall.rda",
        "294cc45bbb97812855751fd060f52f6f3012d9faf4cd9d5dfbe6b0d0c4897211",
    ),
}

Folder = str | os.PathLike[str] | None


def fetch(name: str, folder: Folder) -> Path:
    """The path to a file: in `folder` or `$JAXFDA_DATA` if set, and otherwise in the
    cache.

    A user's folder is only ever read, and nothing is downloaded for it.
    """
    import pooch

    url, checksum = _FILES[name]
    folder = os.environ.get("JAXFDA_DATA") if folder is None else folder
    if not folder:
        try:
            return Path(pooch.retrieve(url, checksum, name, pooch.os_cache("jaxfda")))  # pyright: ignore
        except (OSError, ValueError) as error:
            raise OSError(
                f"{name} could not be downloaded from {url}: {error} To work offline, put the file "
                "in a folder, and pass that as `folder` or set JAXFDA_DATA to it."
            ) from error
    path = Path(folder).expanduser() / name
    if not path.is_file():
        raise FileNotFoundError(f"{name} is not in {folder}. Download it there from {url}.")
    if checksum and pooch.file_hash(str(path)) != checksum:
        raise ValueError(
            f"{path} is not the published file: its checksum differs. Download it again from {url}."
        )
    return path
