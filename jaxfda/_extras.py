"""Import an optional dependency, or say how to get it."""

import importlib
from typing import Any


def import_extra(module: str, extra: str, package: str = "") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = package or module.partition(".")[0]
        raise ImportError(
            f"This needs {package}. Run `pip install {package}`, or install jaxfda with its "
            f"`{extra}` extra."
        ) from error
