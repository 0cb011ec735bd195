"""RL trainers park the optimizer on the host while they generate, by moving its main parameters and its moments."""

from collections.abc import Callable
from weakref import WeakMethod

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mindspeed_npu.master_weights.movable import Movable
from mindspeed_npu.megatron.protocols.optimizers import Optimizer, is_chain

_DATA = vars(torch._C.TensorBase)["data"]
_followers = WeakIdKeyDictionary()


class _Watched(Tensor):
    """A plain tensor in all but an assignment to `data`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def _assign(self, value: Tensor) -> None:
        follow = _followers[self]() if self in _followers else None
        _DATA.__set__(self, follow(self, value) if follow else value)

    data = property(_DATA.__get__, _assign)


def watch(main: Tensor, follow: Callable[[Tensor, Tensor], Tensor]) -> None:
    """From now on, `main.data = value` assigns `follow(main, value)`. That is a method, whose object may be dropped."""
    main.__class__, _followers[main] = _Watched, WeakMethod(follow)


def point(main: Tensor, value: Tensor, *, watched: bool) -> None:
    """Assigns unseen. torch's optimizers batch their work only for tensors of no subclass."""
    _DATA.__set__(main, value)
    main.__class__ = _Watched if watched and main in _followers else Tensor


def offload_to_cpu(optimizer: Optimizer) -> None:
    _move(optimizer, torch.device("cpu"))
    torch.cuda.empty_cache()


def restore_from_cpu(optimizer: Optimizer) -> None:
    _move(optimizer, torch.cuda.current_device())


def _move(optimizer: Optimizer, device: torch.device | int) -> None:
    if is_chain(optimizer):
        for member in optimizer.chained_optimizers:
            _move(member, device)
    elif not optimizer.is_stub_optimizer:
        for main in optimizer.get_parameters():
            # An fp32 weight is its own master. On another device it would lose the hook that fills its main_grad.
            if not isinstance(main, torch.nn.Parameter):
                main.data = main.data.to(device)
        for state in optimizer.optimizer.state.values():
            # Adam reads the step count on the host.
            for name in state.keys() - {"step"}:
                if isinstance(state[name], Tensor | Movable):
                    state[name] = state[name].to(device)
