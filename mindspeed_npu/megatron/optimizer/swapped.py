"""Masters and moments that rest in host memory, and visit the device a piece at a time for their update."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mindspeed_npu.backends.masters import CARRIES_PER_WORD
from mindspeed_npu.master_weights import updates
from mindspeed_npu.master_weights.host_memory import CompressedOnHost, OnHost, PinnedTensor, host_pieces
from mindspeed_npu.master_weights.moments import MOMENTS, plain_moment
from mindspeed_npu.master_weights.pieces import elements_of
from mindspeed_npu.master_weights.split import SplitMaster, flat
from mindspeed_npu.master_weights.swapping import PIECES_ON_DEVICE, Visit, visit_device
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.optimizer.masters import Masters
from mindspeed_npu.megatron.optimizer.region import Weights
from mindspeed_npu.megatron.optimizer.update import step_alone

_HOST = torch.device("cpu")


class _WholeMaster:
    """As in stock, the weight is a copy that each update overwrites."""

    def __init__(self, weights: Weights, spans: list[slice]) -> None:
        self._weights, weight = weights, weights()
        self.stores = [PinnedTensor(weight.shape, spans, torch.float32, weight.device)]
        self.reset()

    def read(self) -> Tensor:
        return plain_moment(self.stores[0], _HOST)

    def write(self, values: Tensor) -> None:
        _fill(self.stores[0], values)

    def reset(self) -> None:
        _fill(self.stores[0], self._weights())


class _Residual:
    """Under master reuse the weight is the master's upper half, so only the rest is on the host."""

    def __init__(self, weights: Weights, spans: list[slice]) -> None:
        self._weights, self.spans, weight = weights, spans, weights()
        units = (1, CARRIES_PER_WORD)
        self.stores = [PinnedTensor(weight.shape, spans, torch.int16, weight.device, unit) for unit in units]

    def read(self) -> Tensor:
        values = torch.empty(len(self._weights()), dtype=torch.float32, device=_HOST)
        for span in self.spans:
            values[span] = self._fetch(span).read()
        return values

    def write(self, values: Tensor) -> None:
        for span in self.spans:
            master = self._fetch(span)
            master.write(values[span].float())
            for store, part in zip(self.stores, (master.low, master.carries), strict=True):
                store.write(span, part)

    def reset(self) -> None:
        for store in self.stores:
            for span in self.spans:
                store.read(span).zero_()

    def _fetch(self, span: slice) -> SplitMaster:
        weight = self._weights()[span]
        return SplitMaster(weight, *(store.read(span).to(weight.device) for store in self.stores))


class SwappedState(Masters):
    """Between steps the device holds none of it. An fp32 parameter is its own master, and only its moments move."""

    def __init__(self, adam: torch.optim.Optimizer, options: Options) -> None:
        super().__init__()
        self._options, self._elements = options, elements_of(adam)
        # Not a main parameter's own, which may be parked on the host.
        self._device = next((main.device for group in adam.param_groups for main in group["params"]), _HOST)
        self._on_host: dict[Tensor, _WholeMaster | _Residual] = {}
        if not options.reuse_fp32_param:
            self.dtypes, self.live_in_weights = (torch.bfloat16, torch.float16), False

    def add_unaliased(self, main: Tensor, weights: Weights) -> None:
        kind = _Residual if self.live_in_weights else _WholeMaster
        self.weights[main], self._on_host[main] = weights, kind(weights, self._spans(main))

    def move(self, main: Tensor, device: torch.device) -> None:
        """It stays on the host."""

    def read(self, main: Tensor) -> Tensor:
        return self._on_host[main].read().view(main.shape)

    def write(self, main: Tensor, values: Tensor) -> None:
        self._on_host[main].write(flat(values))

    def reset(self) -> None:
        for master in self._on_host.values():
            master.reset()

    def moment(self, main: Tensor, values: Tensor | None = None) -> OnHost:
        """A copy of `values`, or zeros, in the form that it keeps between steps."""
        moment: OnHost
        if self._options.compress_optimizer:
            moment = CompressedOnHost(main.shape, self._spans(main), self._device)
        else:
            moment = PinnedTensor(main.shape, self._spans(main), torch.float32, self._device)
        if values is not None:
            _fill(moment, flat(values))
        return moment

    def started_state(self, adam: torch.optim.Optimizer, main: Tensor) -> dict[str, Any]:
        state: dict[str, Any] = adam.state[main]
        state["step"] = state["step"].cpu() if "step" in state else torch.tensor(0.0, device=_HOST)
        for name in MOMENTS:
            if not isinstance(state.get(name), OnHost):
                state[name] = self.moment(main, state.get(name))
        return state

    def step(self, adam: torch.optim.Optimizer) -> None:
        work = [(main, group) for group in adam.param_groups for main in group["params"] if main.grad is not None]
        if work:
            visit_device((visit for pair in work for visit in self._visits(adam, *pair)), work[0][0].device)
        for main, _ in work:
            adam.state[main]["step"] = adam.state[main]["step"] + 1

    def _spans(self, main: Tensor) -> list[slice]:
        times = max(self._options.swap_optimizer_times, 1)
        return host_pieces(main.numel(), self._elements // (times * PIECES_ON_DEVICE))

    def _visits(self, adam: torch.optim.Optimizer, main: Tensor, group: dict[str, Any]) -> Iterator[Visit]:
        assert main.grad is not None
        state, grad, master = self.started_state(adam, main), flat(main.grad), self._on_host.get(main)
        weight = flat(main) if master is None else self.weights[main]()

        def update(span: slice, pieces: list[Tensor]) -> None:
            first, second, *rest = pieces
            piece_state = {"step": state["step"].clone(), "exp_avg": first, "exp_avg_sq": second}
            if master is None:
                step_alone(adam, group, weight[span], grad[span], piece_state)
                if span.stop == len(weight) and not main.is_contiguous():
                    main.copy_(weight.view(main.shape))
            elif isinstance(master, _WholeMaster):
                step_alone(adam, group, rest[0], grad[span], piece_state)
                weight[span].copy_(rest[0])
            elif self._options.fused_adamw:
                member = updates.split_member(SplitMaster(weight[span], *rest), grad[span], piece_state)
                updates.update([member], group, self._elements)
            else:
                split = SplitMaster(weight[span], *rest)
                step_alone(adam, group, merged := split.read(), grad[span], piece_state)
                split.write(merged)

        stores = [*(state[name] for name in MOMENTS), *(master.stores if master else ())]
        return (Visit(stores, span, partial(update, span)) for span in self._spans(main))


def _fill(store: OnHost, values: Tensor) -> None:
    for span in store.spans:
        store.write(span, values[span].to(_HOST).float())
