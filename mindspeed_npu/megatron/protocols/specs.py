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


class LayerSubmodules(Submodules, Protocol):
    """`TransformerLayerSubmodules`."""

    self_attention: Spec
    mlp: Spec
    sharded_state_dict_keys_map: dict[str, str]


class BlockSubmodules(Submodules, Protocol):
    """`TransformerBlockSubmodules`."""

    layer_specs: list[Spec]


class MoESubmodules(Submodules, Protocol):
    experts: Spec
