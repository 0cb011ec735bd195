"""Stand-ins that send Megatron's CUDA calls, and a script's, to the NPU or the CPU."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from mindspeed_npu.megatron.protocols import Function

FACTORIES = (
    *("tensor", "as_tensor", "arange", "linspace", "eye", "randperm"),
    *(
        f"{name}{like}"
        for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")
        for like in ("", "_like")
    ),
)
_SAME_ON_NPU = (
    *("current_device", "device_count", "manual_seed", "Event", "stream", "set_stream", "empty_cache"),
    *("memory_stats", "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
    "reset_peak_memory_stats",
)
_TAKE_A_DEVICE = ("set_device", "synchronize", "current_stream", "default_stream", "get_rng_state", "set_rng_state")


def choose_device(device: str) -> str:
    """Resolves "auto". The NPU counts once torch_npu is loaded, which importing torch does by default."""
    usable = [name for name in ("npu", "cuda") if hasattr(torch, name) and getattr(torch, name).is_available()]
    usable.append("cpu")
    if device == "auto":
        return usable[0]
    if device not in usable:
        raise ValueError(f"device must be 'auto' or one that torch can use here ({', '.join(usable)}), not {device!r}")
    return device


def _translate(value: Any, device: str) -> Any:
    """Turns a name of a CUDA device into the same on `device`, and leaves any other value alone."""
    if isinstance(value, (str, torch.device)) and str(value).partition(":")[0] == "cuda":
        return device if device == "cpu" else str(value).replace("cuda", device)
    return value


def translating_keyword(function: Function, device: str) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        if device == "cpu":
            # Without an accelerator, torch cannot pin.
            kwargs.pop("pin_memory", None)
        if "device" in kwargs:
            kwargs["device"] = _translate(kwargs["device"], device)
        return function(*args, **kwargs)

    return call


@contextmanager
def scriptable_factories() -> Iterator[None]:
    """TorchScript knows an operator by the identity of its function."""
    table = torch.jit._builtins._get_builtin_table()
    ours = {id(getattr(torch, name)): f"aten::{name}" for name in FACTORIES}
    table.update(ours)
    try:
        yield
    finally:
        for key in ours:
            del table[key]


def translating_arguments(function: Function, device: str) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        if "device" in kwargs:
            kwargs["device"] = _translate(kwargs["device"], device)
        return function(*[_translate(arg, device) for arg in args], **kwargs)

    return call


def moving_to(target: str) -> Function:
    """`Tensor.cuda` for another device."""

    def cuda(
        tensor: Tensor, device: torch.device | str | int | None = None, non_blocking: bool = False, **kwargs: Any
    ) -> Tensor:
        where = f"cuda:{device}" if isinstance(device, int) else device or "cuda"
        return tensor.to(_translate(where, target), non_blocking=non_blocking, **kwargs)

    return cuda


def narrowing_labels(predicted_logits: Function) -> Function:
    def predict(vocab_parallel_logits: Tensor, target: Tensor, *args: object, **kwargs: object) -> object:
        return predicted_logits(vocab_parallel_logits, target.int(), *args, **kwargs)

    return predict


class _TypeName(str):
    """A tensor's true type name, which also equals the name of its CUDA twin."""

    def __eq__(self, other: object) -> bool:
        return other in (str.__str__(self), f"torch.cuda.{self.rpartition('.')[2]}")

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def naming_type(tensor_type: Function, device: str) -> Function:
    def name(tensor: Tensor, *args: object, **kwargs: object) -> object:
        result = tensor_type(tensor, *args, **kwargs)
        return _TypeName(result) if isinstance(result, str) and tensor.device.type == device else result

    return name


class _HostEvent:
    """The host runs everything in order, so there is never anything to wait for."""

    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def record(self, stream: object = None) -> None: ...
    def wait(self, stream: object = None) -> None: ...
    def synchronize(self) -> None: ...
    def query(self) -> bool:
        return True


class _HostStream:
    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def wait_stream(self, stream: object) -> None: ...
    def wait_event(self, event: object) -> None: ...
    def synchronize(self) -> None: ...
    def record_event(self, event: _HostEvent | None = None) -> _HostEvent:
        return event or _HostEvent()


class _Generators:
    """`torch.cuda.default_generators`, looked up late: the NPU has none until its runtime has started."""

    def __init__(self, device: str) -> None:
        self._device = device

    def __getitem__(self, index: int) -> object:
        if self._device == "cpu":
            return torch.default_generator
        npu = torch.get_device_module("npu")
        npu.init()
        return npu.default_generators[index]


def cuda_namespace(device: str) -> dict[str, object]:
    """The names of `torch.cuda` that training uses. `is_available` is not among them: torch itself relies on it."""
    if device == "npu":
        npu = torch.get_device_module("npu")
        return {
            **{name: getattr(npu, name) for name in _SAME_ON_NPU},
            **{name: translating_arguments(getattr(npu, name), "npu") for name in _TAKE_A_DEVICE},
            "Stream": type("Stream", (npu.Stream,), {"__new__": translating_arguments(npu.Stream.__new__, "npu")}),
            "default_generators": _Generators(device),
        }
    stream = _HostStream()
    return {
        "current_device": lambda: torch.device("cpu"),
        "device_count": lambda: 1,
        "set_device": lambda device: None,
        "synchronize": lambda device=None: None,
        "Stream": _HostStream,
        "Event": _HostEvent,
        "stream": lambda stream: nullcontext(),
        "current_stream": lambda device=None: stream,
        "default_stream": lambda device=None: stream,
        "manual_seed": lambda seed: torch.default_generator.manual_seed(int(seed)),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        "default_generators": _Generators(device),
    }


def choosing_backend(create_group: Function, device: str, position: int) -> Function:
    """Replaces NCCL in a function whose `backend` argument stands at `position`."""

    def translate(backend: object) -> object:
        if not isinstance(backend, str) or "nccl" not in backend.lower():
            return backend
        return "gloo" if device == "cpu" else backend.lower().replace("nccl", "hccl").replace("cuda", "npu")

    def create(*args: object, **kwargs: object) -> object:
        if "backend" in kwargs:
            kwargs["backend"] = translate(kwargs["backend"])
        if kwargs.get("device_id") is not None:
            # It only makes the communicator start early.
            del kwargs["device_id"]
        return create_group(*[translate(arg) if i == position else arg for i, arg in enumerate(args)], **kwargs)

    return create


def move_to_host(tensor: object, as_numpy: bool = False, record_stream: bool = False) -> object:
    """The token dispatcher's copy of its counts. The caller synchronizes before it reads them."""
    if not isinstance(tensor, Tensor):
        return tensor
    on_host = tensor.to("cpu", non_blocking=True)
    if record_stream and not tensor.is_cpu:
        tensor.record_stream(torch.cuda.current_stream())
    return on_host.numpy() if as_numpy else on_host


def gathering_unevenly(gather: Function) -> Function:
    def call(
        input_: Tensor, group: Any = None, output_split_sizes: Any = None, *args: object, **kwargs: object
    ) -> object:
        if output_split_sizes is None or group.size() == 1:
            return gather(input_, group, output_split_sizes, *args, **kwargs)
        sizes = [int(size) for size in output_split_sizes]
        output = input_.new_empty(sum(sizes), *input_.shape[1:])
        copies = torch.cat([input_] * len(sizes))
        torch.distributed.all_to_all_single(output, copies, sizes, [len(input_)] * len(sizes), group=group)
        return output

    return call


def scattering_unevenly(reduce_scatter: Function) -> Function:
    def call(
        output: Tensor, input_list: list[Tensor], *args: object, group: ProcessGroup | None = None, **kwargs: object
    ) -> object:
        if args or kwargs:
            return reduce_scatter(output, input_list, *args, **kwargs, **({} if group is None else {"group": group}))
        total = torch.cat(input_list)
        torch.distributed.all_reduce(total, group=group)
        output.copy_(total.split([len(part) for part in input_list])[torch.distributed.get_rank(group)])
        return None

    return call


@contextmanager
def no_host_generator_warning() -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        return "CPU RNG state changed" not in record.getMessage()

    logger = logging.getLogger("megatron.core.tensor_parallel.random")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
