"""The file in which `monte_carlo` keeps finished replicates. `docs/monte-carlo.md` gives its
format.
"""

import json
import os
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from .._numerics.checks import warn

_FORMAT = "jaxfda-monte-carlo"
_VERSION = 1
_SECONDS_BETWEEN_SAVES = 2.0


class Checkpoint:
    """A run's first replicates, stored with a header that says which run they belong to."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        key: dict[str, Any],
        results: list[dict[str, Any]],
        program: str,
    ):
        self.path = Path(path) / "monte-carlo.npz" if Path(path).is_dir() else Path(path)
        self.header = {
            "format": _FORMAT,
            "version": _VERSION,
            "key": key,
            "results": results,
            "program": program,
        }
        self.stored = 0
        self._due = 0.0

    def load(self) -> list[np.ndarray]:
        """The stored replicates of each result, or nothing if there is no file yet."""
        if not self.path.exists():
            return []
        try:
            with zipfile.ZipFile(self.path), np.load(self.path, allow_pickle=False) as file:
                header = json.loads(file["header"].item())
                if header["format"] != _FORMAT:
                    raise KeyError("format")
                version = header["version"]
                arrays = (
                    [file[f"result_{k}"] for k in range(len(header["results"]))]
                    if version == _VERSION
                    else []
                )
        except (zipfile.BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise ValueError(self._refusal("is not a readable jaxfda checkpoint")) from error
        if version != _VERSION:
            raise ValueError(
                self._refusal(f"has format version {version}, and needs a newer jaxfda")
            )
        if header["key"] != self.header["key"]:
            raise ValueError(self._refusal("was made with another `key`"))
        if header["results"] != self.header["results"]:
            raise ValueError(
                self._refusal(f"holds results of another shape or type: {header['results']}")
            )
        if header["program"] != self.header["program"]:
            warn(
                f"`checkpoint` {self.path} was made by different code, data, hardware or library "
                "versions. Its replicates are kept; delete it if `fn` now computes something else."
            )
        self.stored = len(arrays[0])
        return arrays

    def save(self, results: list[np.ndarray], done: int, *, force: bool = False) -> None:
        """Replace the file in one step, so that a kill leaves either the old one or the new."""
        started = time.monotonic()
        if done <= self.stored or (started < self._due and not force):
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        arrays: dict[str, Any] = {f"result_{k}": result[:done] for k, result in enumerate(results)}
        descriptor, draft = tempfile.mkstemp(".partial", f"{self.path.name}.", self.path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                np.savez(file, header=json.dumps(self.header), **arrays)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, self.path)
        finally:
            Path(draft).unlink(missing_ok=True)
        self.stored = done
        # A large file is saved less often, which keeps saving under a twentieth of the run.
        self._due = time.monotonic() + max(
            _SECONDS_BETWEEN_SAVES, 20 * (time.monotonic() - started)
        )

    def _refusal(self, reason: str) -> str:
        return f"`checkpoint` {self.path} {reason}. It is untouched; delete it or use another path."
