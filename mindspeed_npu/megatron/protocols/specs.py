"""What Megatron builds its layers from. Specs and their submodules are dataclasses."""

from dataclasses import Field
from functools import partial
from typing import Any, ClassVar, Protocol


class Submodules(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


class ClassSpec(Submodules, Protocol):
    """`ModuleSpec`."""

    module: type
    params: dict[str, object]
    submodules: Submodules | None


# 0.19 also has a `partial` of a class or of its classmethod.
Spec = ClassSpec | partial[object]


class MoESubmodules(Submodules, Protocol):
    experts: Spec
