"""Gives values to torch_npu's operators.

Each kernel that torch_npu registered with the dispatcher is wrapped. The real kernel runs first: it checks the
arguments, allocates the results and launches stand-in kernels. If it launched any, a model then computes the values on
the same memory. Wrapping kernels, unlike a dispatch mode, covers every thread, lies below autograd and the program's
own modes, and costs nothing for views or CPU tensors.
"""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch_npu
from torch import Tensor

from conformance.emulator.cann import runtime
from conformance.emulator.chips import active_chip
from conformance.emulator.device import counters, memory, races
from conformance.emulator.device.history import call_site, describe
from conformance.emulator.dispatch import ai_cpu
from conformance.emulator.dispatch.masks import without_masks
from conformance.emulator.dispatch.operators import Operator, host_only
from conformance.emulator.errors import MissingModelError

# These neither touch values nor allocate.
_UNWRAPPED = {
    *("_reshape_alias", "as_strided", "squeeze", "unfold", "unsqueeze", "view", "view_as_complex", "view_as_real"),
    *("get_npu_format", "get_storage_size", "is_pinned", "is_set_to", "npu_change_data_ptr", "set_", "_pin_memory"),
}
_FACTORIES = {
    *("empty", "empty_like", "empty_strided", "new_empty_strided"),
    *("empty_with_format", "unsafe_empty_with_format", "empty_with_swapped_memory"),
}
# These use memory inside the real kernel, where an emptied storage would crash the process.
_COPY_MEMORY = {"copy_", "_to_copy", "clone", "_local_scalar_dense", "_foreach_copy_"}
# torch_npu runs these at the autograd key, and launches from there. None is differentiable.
_LAUNCHED_ABOVE_AUTOGRAD = (
    *("aten::argsort", "aten::argsort.stable", "aten::one_hot", "aten::fill_diagonal_"),
    *("aten::__ior__.Scalar", "aten::__ior__.Tensor"),
)

Kernel = Callable[..., Any]


class _Thread(threading.local):
    outermost: Operator | None = None
    in_listed = False


_thread = _Thread()
_libraries: dict[str, torch.library.Library] = {}


def current_stream() -> int:
    return int(torch_npu._C._npu_getCurrentRawStreamNoWait(torch_npu._C._npu_getDevice()))


def note_fresh(storage: torch.UntypedStorage, kept: int = 0) -> None:
    """Poisons new memory past its first `kept` bytes, and notes the allocation."""
    if storage.nbytes():
        memory.poison_from(storage, kept)
        races.allocated([memory.block_of(storage)], current_stream())


def override(name: str, kernel: Kernel, key: str = "PrivateUse1") -> None:
    """Replaces a kernel by a function of the dispatch key set and the operator's arguments."""
    namespace = name.partition("::")[0]
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _libraries[namespace].impl(name, kernel, key, with_keyset=True)


def install() -> None:
    def registered(*keys: str) -> set[str]:
        names = (name for key in keys for name in torch._C._dispatch_get_registrations_for_dispatch_key(key))
        return {name for name in names if name.startswith(("aten::", "npu::"))} & defined

    defined = {f"{schema.name}.{schema.overload_name}".removesuffix(".") for schema in torch._C._jit_get_all_schemas()}
    native = registered("PrivateUse1")
    composite = registered("CompositeImplicitAutograd", "CompositeExplicitAutograd")
    composite |= registered("CompositeExplicitAutogradNonFunctional")
    for name in native | (registered("CPU") - composite):
        _wrap(name, "PrivateUse1", falls_back=name not in native)
    for name in _LAUNCHED_ABOVE_AUTOGRAD:
        _wrap(name, "AutogradPrivateUse1")
    # With no tensor among their arguments, these reach only their composite kernel.
    for name in ("npu::empty_with_format", "npu::empty_with_swapped_memory"):
        _wrap(name, "CompositeImplicitAutograd", real_key="PrivateUse1")


def _wrap(name: str, key: str, *, falls_back: bool = False, real_key: str | None = None) -> None:
    short = name.partition("::")[2].partition(".")[0]
    if short in _UNWRAPPED:
        return
    real = torch.library.get_kernel(name, real_key or key).call_boxed
    if short in _FACTORIES:
        kernel = _factory(real, swapped=short == "empty_with_swapped_memory")
    elif short in ("resize_", "resize_as_"):
        kernel = _resize(real)
    elif short == "record_stream":
        kernel = _record_stream(real)
    else:
        kernel = _computing(Operator(name, short, real), falls_back)
    if short in ("index", "index_put", "index_put_", "_index_put_impl_"):
        kernel = without_masks(kernel)
    if ai_cpu.is_listed(short) and not falls_back:
        kernel = _noting_ai_cpu(kernel, short)
    override(name, kernel, key)


def _noting_ai_cpu(listed: Kernel, name: str) -> Kernel:
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _thread.in_listed:  # One call may pass through several of its spellings.
            return listed(keys, *args, **kwargs)
        _thread.in_listed = True
        try:
            result = listed(keys, *args, **kwargs)
        finally:
            _thread.in_listed = False
        with host_only():
            if case := ai_cpu.slow_case(name, args, result, active_chip()):
                counters.ai_cpu[describe(call_site(f"{name} ({case})"))] += 1
        return result

    return kernel


def note_wait(name: str) -> None:
    counters.waits[describe(call_site(name))] += 1


def _factory(real: Kernel, *, swapped: bool) -> Kernel:
    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = real(keys, *args, **kwargs)
        if result.device.type == "npu":
            with host_only():
                storage = result.untyped_storage()
                if swapped:
                    memory.poison_from(storage)
                    memory.block_of(storage).swapped = True
                elif _thread.outermost is None:
                    note_fresh(storage)
                else:
                    memory.poison_from(storage)
        return result

    return kernel


def _resize(real: Kernel) -> Kernel:
    def kernel(keys: Any, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        with host_only():
            kept = tensor.untyped_storage().nbytes()
        result = real(keys, tensor, *args, **kwargs)
        with host_only():
            if tensor.untyped_storage().nbytes() > kept:
                note_fresh(tensor.untyped_storage(), kept)
        return result

    return kernel


def _record_stream(real: Kernel) -> Kernel:
    def kernel(keys: Any, tensor: Tensor, stream: torch.Stream, /) -> None:
        real(keys, tensor, stream)
        handle = torch_npu.npu.Stream(
            stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
        ).npu_stream
        history = races.history_of(memory.block_of(tensor.untyped_storage()))
        history.protected = (*{*history.protected, handle},)

    return kernel


def _computing(operator: Operator, falls_back: bool) -> Kernel:
    library = runtime.library
    copies = falls_back or operator.name in _COPY_MEMORY

    def kernel(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not operator.prepared:
            operator.prepare()
        if falls_back:
            counters.fallbacks[operator.name] += 1
        outermost = _thread.outermost
        if outermost is not None:
            return _nested(operator, outermost, keys, args, kwargs)

        if copies:
            _check_storages(args)
        seed = operator.seed(args, kwargs) if operator.random else None
        _thread.outermost = operator
        library.emulator_open()
        try:
            result = operator.call_real(keys, args, kwargs)
        except (RuntimeError, ValueError, IndexError) as error:
            if library.emulator_blind():
                raise MissingModelError(
                    f"The NPU emulator cannot run {operator.qualified_name}: torch_npu checks an inner result of it, "
                    "which has no values here."
                ) from error
            raise
        finally:
            _thread.outermost = None
            stream, unmodelled = divmod(library.emulator_close(), 2)
        if library.emulator_waited():
            note_wait(operator.name)
        if stream or operator.vendor:
            return operator.finish(args, kwargs, result, stream, bool(unmodelled), seed)
        return result

    return kernel


def _check_storages(args: tuple[Any, ...]) -> None:
    with host_only():
        for value in args:
            if isinstance(value, Tensor) and value.is_npu:  # type: ignore[attr-defined]
                memory.locate(value)


def _nested(operator: Operator, outermost: Operator, keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An operator that a real kernel calls. It gets values where it can, since its caller may decide things by them.

    It cannot when its inputs may lack values, or when it may change the inputs of the outermost operator, whose model
    then computes everything.
    """
    library = runtime.library
    if library.emulator_unmodelled() or (operator.mutates and outermost.mutates):
        return operator.call_real(keys, args, kwargs)
    seed = operator.seed(args, kwargs) if operator.random else None
    if operator.mutates:
        _thread.outermost = operator
    try:
        result = operator.call_real(keys, args, kwargs)
    finally:
        _thread.outermost = outermost
    if library.emulator_unmodelled() and operator.has_model():
        library.emulator_modelled()
        return operator.finish(args, kwargs, result, 0, True, seed)
    return result
