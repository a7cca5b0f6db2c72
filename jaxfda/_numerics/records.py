"""Light pytrees for internal use."""

import dataclasses
from typing import dataclass_transform

import equinox as eqx
import jax


@dataclass_transform(frozen_default=True, field_specifiers=(eqx.field,))
class Record:
    """A frozen dataclass and pytree, like `eqx.Module`, which results keep to.

    A module takes some 20 µs to build, and as long to hand over a method. That adds up to much of
    a small plain call.
    """

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))
