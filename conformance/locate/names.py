"""Names of modules and parameters that are the same under every wrapper and in every parallel layout."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.nn import Module, Parameter

# A module, or the chunks that Megatron's virtual pipeline gives one rank.
Model = Module | Sequence[Module]

_COMPILED = "_orig_mod"
_WRAPPED = {_COMPILED, "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
# These call the model `module`, as an ordinary model might call a layer.
_WRAPPERS = ("DataParallel", "DistributedDataParallel", "_BaseDataParallel", "Float16Module", "DeepSpeedEngine")
_BLOCKS = ("TransformerBlock", "MultiTokenPredictionBlock")


class Named(NamedTuple):
    # Without wrappers, and with layers and experts counted over the whole model from 0. The root's is empty.
    name: str
    # As `named_modules()` gives it.
    local: str
    module: Module
    # Less is earlier in the pipeline.
    stage: int
    # The `torch.compile` wrapper that it lies in.
    compiled_in: Module | None = None


class NamedParameter(NamedTuple):
    owner: Named
    name: str
    parameter: Parameter


def chunks(model: Model) -> list[Module]:
    found = list(model) if isinstance(model, Sequence) else [model]
    if not found or not all(isinstance(chunk, Module) for chunk in found):
        raise TypeError(f"model must be a torch.nn.Module or a list of them, not {type(model).__name__}")
    return found


def modules(model: Model) -> list[Named]:
    """Each module once, parents first. Wrappers are left out."""
    seen: set[int] = set()
    return [named for chunk in chunks(model) for named in _walk(Named("", "", chunk, _stage(chunk)), 0, False, seen)]


def parameters(model: Model) -> list[NamedParameter]:
    """Each parameter once, under the first module that has it."""
    found: dict[int, NamedParameter] = {}
    for owner in modules(model):
        for name, parameter in owner.module.named_parameters(recurse=False):
            found.setdefault(id(parameter), NamedParameter(owner, name, parameter))
    return list(found.values())


def is_a(module: object, *classes: str) -> bool:
    """By name, so that the class's package need not be imported."""
    return any(base.__name__ in classes for base in type(module).__mro__)


def joined(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def _walk(named: Named, first_expert: int, in_block: bool, seen: set[int]) -> Iterator[Named]:
    module = named.module
    if id(module) in seen:
        return
    seen.add(id(module))
    children = dict(module.named_children())
    wrapped = children.keys() & ({"module"} if is_a(module, *_WRAPPERS) else _WRAPPED)
    if not wrapped:
        yield named
    if own_experts := vars(module).get("local_expert_indices"):
        first_expert = own_experts[0]
    for key, child in children.items():
        own = key
        if in_block and key.isdigit() and (number := _layer_number(child)) is not None:
            own = str(number)
        elif named.name.endswith(".local_experts") and key.isdigit():
            own = str(first_expert + int(key))
        compiled_in = module if key == _COMPILED and named.compiled_in is None else named.compiled_in
        name = named.name if key in wrapped else joined(named.name, own)
        inner = Named(name, joined(named.local, key), child, named.stage, compiled_in)
        yield from _walk(inner, first_expert, is_a(module, *_BLOCKS), seen)


def _layer_number(module: Module) -> int | None:
    number = getattr(module, "layer_number", None)
    return number - 1 if isinstance(number, int) else None


def _stage(chunk: Module) -> int:
    """The number of a Megatron chunk's first layer. One with none is the pipeline's first or last."""
    for block in chunk.modules():
        if is_a(block, "TransformerBlock"):
            # Not from deeper modules: megatron-core 0.12 numbers a layer's attention within its stage.
            numbers = [_layer_number(layer) for layer in block.get_submodule("layers").children()]
            real = (number for number in numbers if number is not None and number >= 0)
            return min(real, default=-1 if block.pre_process else 2**31)
    return 0
