"""One operator of torch_npu: calling its real kernel, and then accounting for the call and computing its values."""

import ctypes
import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from conformance.emulator.cann import runtime
from conformance.emulator.device import counters, memory, races
from conformance.emulator.device.history import call_site
from conformance.emulator.device.races import Access
from conformance.emulator.dispatch.registry import find_model
from conformance.emulator.errors import MissingModelError, RefusedError

_Key = torch._C.DispatchKey
_CPU = torch.device("cpu")
_CPU_KEYS = torch._C.DispatchKeySet(_Key.CPU)
_ABOVE_THE_HOST = (
    torch._C.DispatchKeySet(_Key.AutogradFunctionality)
    .add(_Key.ADInplaceOrView)
    .add(_Key.AutocastCPU)
    .add(_Key.Python)
    .add(_Key.PythonTLSSnapshot)
)
_NUMBERS = (int, float, bool, complex)

_MAY_TOUCH_SWAPPED = ("fill_", "zero_", "mul_", "npu_apply_adam_w", "npu_hans_encode", "npu_hans_decode")
# Vendor operators carry no tags, and their schemas do not always say what they change.
_RANDOM = ("_npu_dropout", "npu_fusion_attention", "npu_fusion_attention_v2", "npu_fusion_attention_v3")
_UNDECLARED_WRITES = {"npu_grouped_matmul_add": 0}

_torch_python = ctypes.PyDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_python.so"))
_generator_lock = threading.Lock()


class host_only:
    """Keeps autograd, autocast, tensor subclasses and the program's modes out of the emulator's own work."""

    __slots__ = ("functions", "keys")

    def __enter__(self) -> None:
        self.keys = torch._C._ExcludeDispatchKeyGuard(_ABOVE_THE_HOST)
        self.functions = torch._C.DisableTorchFunction()
        self.keys.__enter__()
        self.functions.__enter__()

    def __exit__(self, *details: Any) -> None:
        self.functions.__exit__(*details)
        self.keys.__exit__(*details)


def _with_numbers_as_tensors(call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The 2 of `x + 2` reaches a Python kernel as a number. Only this C++ guard of torch's turns it back."""
    guard = ctypes.create_string_buffer(8)
    _torch_python._ZN5torch3jit29ToIValueAllowNumbersAsTensorsC1Eb(guard, True)
    try:
        return call(*args, **kwargs)
    finally:
        _torch_python._ZN5torch3jit29ToIValueAllowNumbersAsTensorsD1Ev(guard)


def host_seed(seed: int, offset: int) -> int:
    """The seed from which the host draws what the device would draw at this state of its generator."""
    return int.from_bytes(hashlib.blake2b(f"{seed % 2**64} {offset}".encode(), digest_size=7).digest(), "little")


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    with _generator_lock:
        state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            torch.default_generator.set_state(state)


class Operator:
    """One overload. Its schema is read at its first call, since most are never called."""

    def __init__(self, qualified_name: str, name: str, real: Callable[..., Any]) -> None:
        self.qualified_name = qualified_name
        self.name = name
        self.real = real
        self.vendor = qualified_name.startswith("npu::")
        self.prepared = False

    def prepare(self) -> None:
        namespace = getattr(torch.ops, "npu" if self.vendor else "aten")
        overload = getattr(getattr(namespace, self.name), self.qualified_name.partition(".")[2] or "default")
        arguments = overload._schema.arguments
        self.written: set[int | str] = set()
        for position, argument in enumerate(arguments):
            if argument.is_write or argument.name == "out" or _UNDECLARED_WRITES.get(self.name) == position:
                self.written |= {position, argument.name}
        self.mutates = bool(self.written)
        self.tensor_positions = [position for position, each in enumerate(arguments) if "Tensor" in str(each.type)]
        self.random = torch.Tag.nondeterministic_seeded in overload.tags or self.name in _RANDOM
        self.sized_by_data = torch.Tag.dynamic_output_shape in overload.tags or "unique" in self.name
        on_cpu = torch._C._dispatch_has_computed_kernel_for_dispatch_key(self.qualified_name, "CPU")
        self.cpu_kernel = overload._handle.redispatch_boxed if on_cpu and not self.vendor else None
        self.prepared = True

    def has_model(self) -> bool:
        return self.cpu_kernel is not None or find_model(self.name) is not None

    def seed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Generator)]
        npu = torch.get_device_module("npu")
        index = args[0].get_device() if isinstance(args[0], Tensor) else -1
        index = npu.current_device() if index < 0 else index
        generator = given[0] if given and given[0].device != _CPU else npu.default_generators[index]
        return host_seed(generator.initial_seed(), generator.get_offset())

    def call_real(self, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._call(self.real, keys, args, kwargs)

    def _call(self, kernel: Callable[..., Any], keys: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for position in self.tensor_positions:
            if position < len(args) and type(args[position]) in _NUMBERS:
                return _with_numbers_as_tensors(kernel, keys, *args, **kwargs)
        return kernel(keys, *args, **kwargs)

    def finish(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        stream: int,
        unmodelled: bool,
        seed: int | None,
    ) -> Any:
        """Checks the order of a call that the real kernel made on `stream`, and returns its result with values."""
        with host_only():
            accesses: list[Access] = []
            written = self.written
            host_args = [self._on_host(value, index in written, accesses) for index, value in enumerate(args)]
            host_kwargs = {name: self._on_host(value, name in written, accesses) for name, value in kwargs.items()}
            if self.name == "npu_hans_encode" and not (len(args) > 1 and args[1]):
                accesses[1] = (*accesses[1][:2], False)  # Without `statistic` the table is only read.
            elif self.name == "_npu_dropout_gen_mask":
                accesses.clear()  # It runs on a second stream, and takes only the dtype of its tensor.
            if stream:
                site = call_site(self.name)
                races.check(accesses, stream, site)
            if unmodelled or (self.vendor and find_model(self.name)):
                result = self._compute(host_args, host_kwargs, result, seed)
            if unmodelled or stream:
                counters.operators[self.name] += 1
            if stream:
                fresh = [] if self.mutates else _fresh(result, accesses)
                races.record(accesses + fresh, stream, site)
                if fresh and not (isinstance(result, Tensor) and result.is_cpu):
                    races.allocated([block for block, _, _ in fresh], stream)
        return result

    def _on_host(self, value: Any, writes: bool, accesses: list[Access]) -> Any:
        if isinstance(value, Tensor):
            if value.is_cpu or value.is_meta:
                if _is_pinned(value):
                    accesses.append((*memory.locate(value), writes))
                return value
            block, view = memory.locate(value)
            if block.swapped and self.name not in _MAY_TOUCH_SWAPPED:
                raise RefusedError(
                    f"{self.name} cannot touch swapped memory; only {', '.join(_MAY_TOUCH_SWAPPED)} can."
                )
            accesses.append((block, view, writes))
            alias = view.host.conj() if value.is_conj() else view.host
            return alias._neg_view() if value.is_neg() else alias
        if type(value) is list:
            return [self._on_host(each, writes, accesses) for each in value]
        if type(value) is torch.device:
            return _CPU
        return None if isinstance(value, torch.Generator) else value

    def _compute(self, args: list[Any], kwargs: dict[str, Any], result: Any, seed: int | None) -> Any:
        if seed is not None:
            with _seeded(seed):
                return self._compute(args, kwargs, result, None)
        model = find_model(self.name)
        if model is not None:
            values = model(*args, **kwargs)
        elif self.cpu_kernel is None:
            raise MissingModelError(
                f"The NPU emulator has no model of {self.qualified_name}: give it one with "
                f"conformance.emulator.register_model({self.name!r}, fn)."
            )
        elif self.sized_by_data and self.mutates:
            # The results' sizes are not known yet, and a tensor on device memory cannot grow.
            resizable = {name: kwargs[name].new_empty(0) for name in kwargs if name in self.written}
            values = self._call(self.cpu_kernel, _CPU_KEYS, args, {**kwargs, **resizable})
        else:
            values = self._call(self.cpu_kernel, _CPU_KEYS, args, kwargs)
        if isinstance(result, _NUMBERS):  # As from torch.equal, which read it back from a kernel without values.
            return values
        if values is not None or not self.mutates:
            self._store(result, values)
        return result

    def _store(self, result: Any, values: Any) -> None:
        if isinstance(result, (tuple, list)):
            if not isinstance(values, (tuple, list)) or len(values) != len(result):
                raise MissingModelError(f"The model of {self.name} must return {len(result)} results.")
            for each, value in zip(result, values, strict=True):
                self._store(each, value)
        elif isinstance(result, Tensor):
            if not (values is None or isinstance(values, Tensor) or callable(values)):
                raise MissingModelError(f"The model of {self.name} must give a tensor, not {type(values).__name__}.")
            if self.sized_by_data and result.shape != values.shape:
                result.resize_(values.shape)
            target = result if result.is_cpu else memory.host(result)
            if values is target:
                return
            if values is None:
                memory.poison(target)
            elif not isinstance(values, Tensor):
                values(target)
            elif values.shape == target.shape:
                target.copy_(values)
            elif values.numel() == target.numel() == 0 or values.squeeze().shape == target.squeeze().shape:
                target.copy_(values.reshape(target.shape))
            else:
                raise MissingModelError(
                    f"The model of {self.name} gave shape {tuple(values.shape)}, but torch_npu allocated "
                    f"{tuple(target.shape)}."
                )


def _is_pinned(tensor: Tensor) -> bool:
    return bool(runtime.library.emulator_is_pinned(ctypes.c_void_p(tensor.data_ptr())))


def _fresh(result: Any, accesses: list[Access]) -> list[Access]:
    """The results that are new memory, as writes."""
    if isinstance(result, (tuple, list)):
        return [access for each in result for access in _fresh(each, accesses)]
    if not isinstance(result, Tensor) or result.is_meta or (result.is_cpu and not _is_pinned(result)):
        return []
    block, view = memory.locate(result)
    return [] if any(block is access[0] for access in accesses) else [(block, view, True)]
