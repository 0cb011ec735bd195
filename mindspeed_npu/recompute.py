"""Frees a function's output once its consumer has run, and refills it in backward.

The function runs with autograd on, but what it saves is dropped. Backward reruns it only to get those tensors and
the output back. The graph is thus the ordinary one, and gradients add up in the ordinary order, bit for bit.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._pytree import tree_leaves

from mindspeed_npu.autograd.eager import eager
from mindspeed_npu.autograd.originals import Kept, begin_saving
from mindspeed_npu.matmuls import replayable

R = TypeVar("R")


class _State(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


_further_states: list[_State] = []
_maker_of: "weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[_Call]]" = weakref.WeakKeyDictionary()
_rerunning: ContextVar[bool] = ContextVar("rerunning", default=False)


@contextmanager
def rewinding(get_state: Callable[[], Any], set_state: Callable[[Any], object]) -> Iterator[None]:
    """Has functions checkpointed inside rerun under this state as they first saw it, and leave it as it was."""
    # The block may end only at exit, when the module's names are gone.
    state, states = _State(get_state, set_state), _further_states
    states.append(state)
    try:
        yield
    finally:
        states.remove(state)


class CheckpointWithoutOutput:
    """Serves one call of one function.

        checkpoint = CheckpointWithoutOutput()
        hidden = checkpoint.checkpoint(activation, x)
        y = linear(hidden)
        checkpoint.discard_output_and_register_recompute(y)

    The function must give the same bits when it is run again; random, autocast and 8-bit state are restored for that.
    """

    def __init__(self) -> None:
        self._used = False
        self._call: _Call | None = None

    @eager
    def checkpoint(self, function: Callable[..., R], *args: Any) -> R:
        """Returns `function(*args)`, keeping only the arguments for backward."""
        if self._used:
            raise RuntimeError("a CheckpointWithoutOutput serves one call of checkpoint(); make a new one")
        self._used = True
        if not torch.is_grad_enabled():
            return function(*args)
        call = _Call(function, args)
        with saved_tensors_hooks(call.drop, call.fetch):
            result: R = call.function(*args)
        call.note_outputs(result, args)
        self._call = call
        return result

    @eager
    def discard_output_and_register_recompute(self, hook_tensor: Tensor) -> None:
        """Frees the output until the gradient of `hook_tensor` arrives; frees nothing if it has no gradient.

        The output must not be read in between, and each of its consumers must come before `hook_tensor` in the graph.
        """
        if not isinstance(hook_tensor, Tensor):
            raise TypeError(f"hook_tensor must be a tensor, not {type(hook_tensor).__name__}")
        if self._call is None or hook_tensor.grad_fn is None:
            return
        self._call.keep(hook_tensor)
        self.discard_output()
        hook_tensor.register_hook(self.recompute)
        # A view that is later changed in place gets a new history, which passes by its hooks but not by its base's.
        if (base := hook_tensor._base) is not None and base.grad_fn is not None:
            base.register_hook(self.recompute)

    @eager
    def discard_output(self) -> None:
        """Frees the output until `recompute`, which the caller must then arrange.

        An output is kept if it needs no gradient, was changed in place, or is memory that the function did not make.
        """
        # Here an enclosing checkpoint is rerunning us for our tensors, and no hook of this run would ever fire.
        if self._call is not None and not _rerunning.get() and torch._C._current_graph_task_id() == -1:
            self._call.discard()

    @eager
    def recompute(self, grad: Tensor | None = None) -> None:
        """Refills the output, once. Serves as a gradient hook."""
        if self._call is not None:
            self._call.rerun()


class _Dropped:
    """Stands in for a tensor that the function saved, until the rerun supplies it."""

    def __init__(self, tensor: Tensor) -> None:
        self.form = (tensor.shape, tensor.dtype)
        self.source = weakref.ref(_root(tensor))
        self.version = tensor._version
        self.kept: Kept | None = None

    def is_stale(self) -> bool:
        source = self.source()
        return source is not None and source._version != self.version


class _Output(NamedTuple):
    position: int
    alias: Tensor
    version: int
    nbytes: int


class _SaveArguments(torch.autograd.Function):
    """Saves as any operator would, so that the caller's saved-tensor hooks and autograd's version check apply."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.empty_like(anchor)


class _Call:
    """What it takes to run a function again. The graph owns it, and it never refers to its own part of the graph."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.function = replayable(function)
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        self._constants = {position: arg for position, arg in enumerate(args) if not isinstance(arg, Tensor)}
        nested = [leaf for leaf in tree_leaves(self._constants) if _is_dense(leaf) and not leaf.is_inference()]
        self._nested = [_Dropped(leaf) for leaf in nested]
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        self._saver: Any = _SaveArguments.apply(anchor, *tensors)  # type: ignore[no-untyped-call]
        devices = {torch.device("cpu"), *(leaf.device for leaf in tree_leaves(args) if isinstance(leaf, Tensor))}
        self._states = [(state, state.get()) for state in (*map(_generator, devices), *_further_states)]
        self._autocasts = [_current_autocast(device.type) for device in devices]
        self._dropped: list[weakref.ref[_Dropped]] = []
        self._outputs: list[_Output] = []
        self._discarded: list[_Output] = []

    def drop(self, tensor: Tensor) -> _Dropped:
        begin_saving(tensor)
        dropped = _Dropped(tensor)
        self._dropped.append(weakref.ref(dropped))
        return dropped

    def fetch(self, dropped: _Dropped) -> Tensor:
        self.rerun()
        assert dropped.kept is not None
        return dropped.kept.unpack()

    def note_outputs(self, result: Any, args: tuple[Any, ...]) -> None:
        borrowed = [leaf.untyped_storage() for leaf in tree_leaves(args) if _is_dense(leaf)]
        began = self._saver.grad_fn._sequence_nr()
        for position, output in enumerate(tree_leaves(result)):
            if not _is_dense(output):
                continue
            storage, node = output.untyped_storage(), _root(output).grad_fn
            # A parameter has no node, and a tensor that the function found in its closure has an older one.
            if node is not None and node._sequence_nr() > began and storage not in borrowed:
                self._outputs.append(_Output(position, output.detach(), output._version, storage.nbytes()))
                _maker_of[storage] = weakref.ref(self)

    def keep(self, tensor: Tensor) -> None:
        """A consumer that does nothing, such as dropout at rate zero, returns the output's own memory."""
        if _is_dense(tensor):
            self._outputs = [
                out for out in self._outputs if out.alias.untyped_storage() is not tensor.untyped_storage()
            ]

    def discard(self) -> None:
        for output in self._outputs:
            storage = output.alias.untyped_storage()
            if output.alias._version == output.version and storage.resizable():
                storage.resize_(0)
                self._discarded.append(output)
        self._outputs = []

    def rerun(self) -> None:
        if self._saver is None:
            return
        waiting = [reference() for reference in self._dropped]
        if any(dropped is not None and dropped.is_stale() for dropped in (*waiting, *self._nested)):
            raise RuntimeError("a tensor that a checkpointed function needs has been modified by an inplace operation")
        args = list(self._saver.grad_fn.saved_tensors)
        for position, constant in self._constants.items():
            args.insert(position, constant)
        _refill(args)
        saved: list[Tensor] = []
        with self._as_at_first(), saved_tensors_hooks(partial(_collect, saved), lambda tensor: tensor):
            outputs = tree_leaves(self.function(*args))

        if (
            len(saved) != len(waiting)
            or any(old and old.form != (new.shape, new.dtype) for old, new in zip(waiting, saved, strict=True))
            or any(outputs[old.position].untyped_storage().nbytes() != old.nbytes for old in self._discarded)
        ):
            raise RuntimeError("a checkpointed function took another course when it was run again")
        for dropped, tensor in zip(waiting, saved, strict=True):
            if dropped is not None:
                # A parameter comes back as itself. What the rerun made has the wrong history.
                dropped.kept = Kept(tensor, is_original=tensor is dropped.source())
        for output in self._discarded:
            # Through the storage, so that the consumer's saved views work again and see no change of version.
            storage = output.alias.untyped_storage()
            storage.resize_(output.nbytes)
            storage.copy_(outputs[output.position].untyped_storage())
        # The graph may outlive backward, and must not keep the arguments alive with it.
        self._saver = None
        del self.function, self._constants, self._states
        self._outputs, self._discarded = [], []

    @contextmanager
    def _as_at_first(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(_rerunning.reset, _rerunning.set(True))
            for state, _ in self._states:
                stack.callback(state.set, state.get())
            for state, value in self._states:
                state.set(value)
            for autocast in self._autocasts:
                stack.enter_context(autocast())
            stack.enter_context(torch.enable_grad())
            yield


def _refill(args: list[Any]) -> None:
    """In a chain of checkpoints, an argument may be an output whose own hook has yet to fire."""
    for leaf in filter(_is_dense, tree_leaves(args)):
        storage = leaf.untyped_storage()
        if storage.nbytes() == 0 and storage in _maker_of and (maker := _maker_of[storage]()) is not None:
            maker.rerun()


def _collect(saved: list[Tensor], tensor: Tensor) -> Tensor:
    saved.append(tensor if tensor.is_leaf else tensor.detach())
    return saved[-1]


def _root(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _generator(device: torch.device) -> _State:
    if device.type == "cpu":
        return _State(torch.get_rng_state, torch.set_rng_state)
    module = torch.get_device_module(device)
    return _State(partial(module.get_rng_state, device), partial(module.set_rng_state, device=device))


def _current_autocast(device_type: str) -> Callable[[], torch.autocast]:
    return partial(
        torch.autocast,
        device_type,
        dtype=torch.get_autocast_dtype(device_type),
        enabled=torch.is_autocast_enabled(device_type),
        cache_enabled=torch.is_autocast_cache_enabled(),
    )
