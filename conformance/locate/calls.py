"""Numbers the microbatches of a step and the calls in each, and matches a recomputation with the call it repeats."""

from collections import Counter, defaultdict
from typing import NamedTuple

import torch

from conformance.locate import graph
from conformance.steps import is_training


class Call(NamedTuple):
    microbatch: int
    number: int
    evaluating: bool


class _Ungraphed(NamedTuple):
    call: Call
    # Autograd's clock as the microbatch began (None in a nested checkpoint), and as the call did.
    microbatch_began: int | None
    began: int


class Calls:
    def __init__(self) -> None:
        self._microbatches: Counter[tuple[int, bool]] = Counter()
        self._counts: Counter[int] = Counter()
        self._microbatch, self._evaluating, self._began = 0, False, 0
        # By module, the calls in training that left no graph. A reentrant checkpoint runs them again.
        self._ungraphed: defaultdict[int, list[_Ungraphed]] = defaultdict(list)

    def next_step(self) -> None:
        self._microbatches.clear()
        self._ungraphed.clear()

    def begin_microbatch(self, outermost: int) -> None:
        """Evaluation is counted apart, so that it shifts no number of training."""
        self._evaluating, self._began = not is_training(), graph.clock()
        self._microbatch = self._microbatches[outermost, self._evaluating]
        self._microbatches[outermost, self._evaluating] += 1
        self._counts.clear()

    def new(self, module: int) -> Call:
        call = Call(self._microbatch, self._counts[module], self._evaluating)
        self._counts[module] += 1
        if not self._evaluating and not torch.is_grad_enabled():
            self._ungraphed[module].append(_Ungraphed(call, self._began, graph.clock()))
        return call

    def repeated(self, module: int) -> Call | None:
        """None if backward goes through the first call's graph, as under a checkpoint that is not reentrant."""
        node, waiting = graph.running_node(), self._ungraphed.get(module)
        if not waiting:
            return None
        own = [] if not torch.is_grad_enabled() else [each for each in waiting if each.microbatch_began is None]
        if not own:
            starts = [start for each in waiting if (start := each.microbatch_began) is not None and start <= node]
            own = [each for each in waiting if not starts or each.microbatch_began == max(starts)]
        # A checkpoint's node is made just before its calls. One that frees an output is rerun from a later node.
        match = next((each for each in own if each.began > node), own[-1])
        waiting.remove(match)
        if not torch.is_grad_enabled():
            waiting.append(_Ungraphed(match.call, None, graph.clock()))
        return match.call
