"""The file in which `monte_carlo` keeps finished replicates. `docs/monte-carlo.md` gives its
format.
"""

import functools
import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import time
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from .._runtime.arrays import devices, is_float

_FORMAT = "jaxfda-monte-carlo"
_VERSION = 1
_SECONDS_BETWEEN_SAVES = 2.0
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    NotImplementedError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The replicates stored in a `monte_carlo` checkpoint, whatever code or release wrote it.

    Args:
        path: The `checkpoint` that `monte_carlo` was given.

    Returns:
        An array for each result, with a row for each replicate. It has the name that the replicate
        gave it, with dots between nested names, as in `"band.lower"`. A lone array is `"result"`.
    """
    header, arrays = _read(_file(path))
    paths = [result["path"] for result in header["results"]]
    names = [re.sub(r"\['?(.*?)'?\]", r".\1", path).removeprefix(".") or "result" for path in paths]
    return dict(zip(names if len(set(names)) == len(names) else paths, arrays, strict=True))


class Checkpoint:
    """A run's first replicates, stored with a header that says which run they belong to.

    Under the same libraries, a digest of the program says whether they are this run's. Under others
    it cannot, and they are trusted only once each has been computed again.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        key: dict[str, Any],
        results: list[dict[str, Any]],
        program: str | None,
    ):
        self.path = _file(path)
        self.header = {
            "format": _FORMAT,
            "version": _VERSION,
            "key": key,
            "results": results,
            "program": program,
            "environment": _environment(),
        }
        self.arrays: list[np.ndarray] = []
        self.stored, self.is_trusted, self._due = 0, True, 0.0
        if self.path.exists():
            self._load()

    def check(self, results: list[np.ndarray], start: int, stop: int) -> None:
        """Compare fresh replicates with any that are stored, which then take their place."""
        rows = slice(start, min(stop, self.stored))
        if self.is_trusted or start >= self.stored:
            return
        for result, stored in zip(results, self.arrays, strict=True):
            if len(odd := _differences(result[rows], stored[rows], stored)):
                raise ValueError(
                    _refusal(
                        self.path,
                        f"is another study's: `fn` gives another replicate {start + odd[0]}",
                    )
                )
            result[rows] = stored[rows]

    def save(self, results: list[np.ndarray], done: int, *, force: bool = False) -> None:
        """Replace the file in one step, so that a kill leaves either the old one or the new."""
        started = time.monotonic()
        if done <= self.stored or (started < self._due and not force):
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        arrays: dict[str, Any] = {f"result_{k}": result[:done] for k, result in enumerate(results)}
        draft = self.path.with_name(f"{self.path.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            with draft.open("xb") as file:
                if self.path.exists():
                    shutil.copymode(self.path, draft)
                np.savez(file, header=json.dumps(self.header), **arrays)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, self.path)
        finally:
            draft.unlink(missing_ok=True)
        self.stored, self.is_trusted = done, True
        # A large file is saved less often, which keeps saving under a twentieth of the run.
        self._due = time.monotonic() + max(
            _SECONDS_BETWEEN_SAVES, 20 * (time.monotonic() - started)
        )

    def _load(self) -> None:
        header, self.arrays = _read(self.path)
        if header["key"] != self.header["key"]:
            raise ValueError(_refusal(self.path, "was made with another `key`"))
        if header["results"] != self.header["results"]:
            raise ValueError(
                _refusal(self.path, f"holds results of another shape or type: {header['results']}")
            )
        comparable = header.get("environment") == self.header["environment"]
        if comparable and header["program"] != self.header["program"]:
            raise ValueError(
                _refusal(self.path, "is another study's: `fn` or its data have changed")
            )
        self.stored = len(self.arrays[0])
        self.is_trusted = comparable and header["program"] is not None


def _file(path: str | os.PathLike[str]) -> Path:
    """Where the data really are, so that saving does not replace a symbolic link."""
    path = Path(path).expanduser()
    return (path / "monte-carlo.npz" if path.is_dir() else path).resolve()


def _read(path: Path) -> tuple[dict[str, Any], list[np.ndarray]]:
    with path.open("rb") as stream:
        try:
            with np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
                header = json.loads(file["header"].item())
                if header["format"] != _FORMAT:
                    raise KeyError("format")
                if header["version"] == _VERSION:
                    return header, _arrays(file, header)
        except _DAMAGE as error:
            raise ValueError(
                f"`checkpoint` {path} is not a readable jaxfda checkpoint: it is corrupt, or "
                "another kind of file. It is untouched; delete it or use another path."
            ) from error
    raise ValueError(
        f"`checkpoint` {path} has format version {header['version']}, and needs a newer jaxfda."
    )


def _arrays(file: Any, header: dict[str, Any]) -> list[np.ndarray]:
    arrays = []
    for k, result in enumerate(header["results"]):
        array, is_key = file[f"result_{k}"], result["dtype"].startswith("key<")
        dtype = np.dtype(np.uint32 if is_key else jnp.dtype(result["dtype"]))
        # NumPy stores the types that it does not know, such as bfloat16, as raw bytes.
        array = array.view(dtype) if array.dtype.kind == "V" else array
        shape = list(array.shape[1 : -1 if is_key else None])
        if array.dtype != dtype or shape != result["shape"] or not isinstance(result["path"], str):
            raise ValueError("An array is not as its header says.")
        arrays.append(array)
    if len({len(array) for array in arrays}) != 1 or not {"key", "program"} <= set(header):
        raise ValueError("The file is incomplete.")
    return arrays


def _differences(fresh: np.ndarray, stored: np.ndarray, sample: np.ndarray) -> np.ndarray:
    """The replicates that differ by more than another release's or machine's rounding would."""
    same = (fresh == stored) | ((fresh != fresh) & (stored != stored))
    if is_float(stored) or stored.dtype.kind == "c":
        precision = float(jnp.finfo(stored.dtype).eps)
        kind = complex if stored.dtype.kind == "c" else float
        fresh, stored, sample = (x.astype(kind) for x in (fresh, stored, sample[:100]))
        finite, sample = (np.where(np.isfinite(x), x, 0) for x in (stored, sample))
        spread = np.median(np.abs(sample - np.median(np.real(sample), 0)), 0)
        with np.errstate(invalid="ignore"):
            same |= (
                np.abs(fresh - stored) <= 16 * precision * np.abs(finite) + precision**0.5 * spread
            )
    return np.flatnonzero(~same.reshape(len(same), -1).all(1))


@functools.cache
def _environment() -> dict[str, str]:
    """What a traced program depends on, besides the user's own code."""
    source = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(file.read_bytes())
    versions = {
        name: importlib.metadata.version(name)
        for name in ("equinox", "jax", "jaxlib", "numpy", "optax")
    }
    return versions | {"jaxfda": source.hexdigest(), "platform": devices()[0].platform}


def _refusal(path: Path, reason: str) -> str:
    return (
        f"`checkpoint` {path} {reason}. It is untouched, and `read_checkpoint` still opens it. Use "
        "another path, or delete it."
    )
