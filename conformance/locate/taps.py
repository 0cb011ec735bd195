"""Shows a listener what enters and leaves each module, forward and backward."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_map_only
from torch.utils.hooks import RemovableHandle

from conformance.locate import contents, graph
from conformance.locate.calls import Call, Calls
from conformance.locate.hooks import AroundCompiled, Hook
from conformance.locate.names import Model, Named, is_a, modules
from conformance.locate.order import Ran
from conformance.locate.points import ALL, INPUT, INPUT_GRADIENT, OUTPUT, OUTPUT_GRADIENT, Phase, Point


class Tap(NamedTuple):
    point: Point
    owner: Named
    # From 0 in each step.
    microbatch: int
    # Whether the model was called without gradients.
    evaluating: bool


class _Frame(NamedTuple):
    owner: Named
    call: Call | None
    began: int
    inputs: dict[graph.Edge, graph.Receiver]


class Taps:
    """The listener gets the live tensor, outside autograd and autocast, and must not change it.

    If it returns a tensor for an output or a gradient, the model goes on with those values.
    An input's gradient is the module's own share of it. Recomputation is not a call. A compiled module is seen from
    outside only, since a break in its graph would change its results. `on_call` runs as each microbatch begins,
    and `on_return` as its forward pass ends or raises. Unless `summed`, a share comes in parts, one for each use.
    """

    def __init__(
        self,
        model: Model,
        listener: Callable[[Tap, Tensor], Tensor | None],
        kinds: Collection[str] = ALL,
        only: Callable[[Named], bool] = lambda named: True,
        on_call: Callable[[], None] = lambda: None,
        on_return: Callable[[], None] = lambda: None,
        summed: bool = True,
    ) -> None:
        self._listener, self._kinds, self._on_call = listener, kinds, on_call
        self._on_return, self._summed = on_return, summed
        self._calls, self._frames = Calls(), list[_Frame]()
        self._ran: defaultdict[tuple[int, Phase], _Sequence] = defaultdict(_Sequence)
        self._handles: list[RemovableHandle | AroundCompiled] = []
        hooked: set[int] = set()
        for named in modules(model):
            module = named.module if named.compiled_in is None else named.compiled_in
            if id(module) not in hooked and (not named.name or only(named)):
                self._attach(named, module, only(named))
            hooked.add(id(module))

    def __enter__(self) -> "Taps":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def next_step(self) -> None:
        self._calls.next_step()

    def sequences(self) -> list[Ran]:
        """The points that have been tapped on this rank, for `Order`."""
        return [(stage, sequence.points()) for (stage, _), sequence in self._ran.items()]

    def _attach(self, named: Named, module: Module, wanted: bool) -> None:
        kinds = set(self._kinds if wanted else ())
        # What a model or block returns in an earlier pipeline stage is not its output.
        if vars(named.module).get("post_process") is False:
            kinds -= {OUTPUT, OUTPUT_GRADIENT}
        enter = partial(self._enter, named, kinds, contents.argument_names(named.module))
        leave = Hook(module, partial(self._leave, named, kinds))
        if module._compiled_call_impl is not None:
            self._handles.append(AroundCompiled(module, Hook(module, partial(enter, None)), leave))
            return
        # A scripted module's own methods refuse, though its hooks run whenever Python calls it.
        last = Module.register_forward_hook(module, leave, always_call=True)
        first = Hook(module, partial(enter, last.id))
        self._handles += [last, Module.register_forward_pre_hook(module, first, prepend=True, with_kwargs=True)]

    def _enter(
        self,
        owner: Named,
        kinds: set[str],
        names: list[str],
        leave: int | None,
        module: Module,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> None:
        # What the module's other hooks do is the module's doing, also if they were added later.
        if leave is not None:
            module._forward_hooks.move_to_end(leave)  # type: ignore[attr-defined]
        is_rerun = graph.in_backward()
        if not owner.name and not is_rerun:
            # An interrupt runs no hooks.
            self._frames.clear()
        if is_outermost := not self._frames and not is_rerun:
            self._on_call()
            self._calls.begin_microbatch(id(module))
        call = self._calls.repeated(id(module)) if is_rerun else self._calls.new(id(module))
        inputs: dict[graph.Edge, graph.Receiver] = {}
        if call and (INPUT in kinds or INPUT_GRADIENT in kinds):
            phase = Phase.DATA if is_outermost and not owner.name else Phase.FORWARD
            for suffix, tensor in contents.arguments(names, args, kwargs):
                if INPUT in kinds and not is_rerun:
                    self._emit(owner, call, phase, INPUT, suffix, tensor)
                if INPUT_GRADIENT in kinds and tensor.requires_grad and torch.is_grad_enabled():
                    receive = partial(self._emit, owner, call, Phase.BACKWARD, INPUT_GRADIENT, suffix)
                    inputs.setdefault(graph.edge(tensor), receive)
        self._frames.append(_Frame(owner, call, graph.clock(), inputs))

    def _leave(self, owner: Named, kinds: set[str], module: Module, args: object, result: object) -> object:
        if not self._frames or self._frames[-1].owner is not owner:
            return None
        _, call, began, inputs = self._frames.pop()
        if call is None:
            return None
        outputs, replaced = list(contents.tensors(result)), dict[int, Tensor]()
        for suffix, tensor in outputs:
            is_seen = OUTPUT in kinds and not graph.in_backward()
            if is_seen and (values := self._emit(owner, call, Phase.FORWARD, OUTPUT, suffix, tensor)) is not None:
                replaced[id(tensor)] = graph.Replaced.apply(tensor, values)  # type: ignore[no-untyped-call]
            if OUTPUT_GRADIENT in kinds and graph.is_made_since(tensor, began) and torch.is_grad_enabled():
                graph.on_gradient(tensor, partial(self._emit, owner, call, Phase.BACKWARD, OUTPUT_GRADIENT, suffix))
        if inputs:
            graph.on_shares((tensor for _, tensor in outputs), began, inputs, self._summed)
        if not self._frames and not graph.in_backward():
            self._on_return()
        return tree_map_only(Tensor, lambda each: replaced.get(id(each), each), result) if replaced else None

    def _emit(self, owner: Named, call: Call, phase: Phase, kind: str, suffix: str, tensor: Tensor) -> Tensor | None:
        if not self._handles:
            return None
        point = Point(phase, owner.name, kind + suffix, call.number)
        self._ran[owner.stage, phase].add(point)
        # Selective checkpointing replays operators by count, so it must not see the listener's.
        is_counted = is_a(_get_current_dispatch_mode(), "_CachingTorchDispatchMode")
        with torch.no_grad(), torch._C._DisableAutocast(), _pop_mode_temporarily() if is_counted else nullcontext():
            return self._listener(Tap(point, owner, call.microbatch, call.evaluating), tensor)


class Glance(NamedTuple):
    owner: Named
    phase: Phase
    # One of `ALL`. With the suffix, it is the name of a point's tensor.
    kind: str
    suffix: str
    evaluating: bool


class Glances(Taps):
    """Cheaper taps for a listener that only reads, and keeps autograd and dispatch modes out by itself."""

    def __init__(
        self,
        model: Model,
        listener: Callable[[Glance, Tensor], None],
        on_call: Callable[[], None],
        on_return: Callable[[], None],
    ) -> None:
        super().__init__(model, lambda *_: None, on_call=on_call, on_return=on_return, summed=False)
        self._reader = listener

    def _emit(self, owner: Named, call: Call, phase: Phase, kind: str, suffix: str, tensor: Tensor) -> None:
        if self._handles:
            self._reader(Glance(owner, phase, kind, suffix, call.evaluating), tensor)


class _Sequence:
    """A point that first runs late, such as an expert's that had no tokens, goes after the one that ran before it."""

    def __init__(self) -> None:
        self._next: dict[Point | None, Point | None] = {None: None}
        self._last: Point | None = None

    def add(self, point: Point) -> None:
        if point not in self._next:
            self._next[point], self._next[self._last] = self._next[self._last], point
        self._last = point

    def points(self) -> list[Point]:
        found, point = [], self._next[None]
        while point is not None:
            found.append(point)
            point = self._next[point]
        return found
