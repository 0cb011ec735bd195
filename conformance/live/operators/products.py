"""The three matmuls of a linear map, each judged on the operands that it really got.

One element of a chain's result depends on whole weights, but one of a single product on a row and a column. So the
sample stays small, and the bound stays tight at widths where that of the chain would admit almost anything.

A dense map is treated as one expert's. Shapes: K input features, N output features, E experts.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from conformance.bounds import Bounded
from conformance.live import sampling
from conformance.live.case import Case
from conformance.live.inspector import Inspector, Judge, Sample
from conformance.live.verdict import Verdict
from conformance.tolerances import WORKING_DTYPE
from mindspeed_npu.observers import Call

# A parameter's gradient sums over all rows, so its sample grows with them.
MOST_SUMMED_ROWS = 1 << 16
TOO_MANY_ROWS = f"parameter gradients that sum over more than {MOST_SUMMED_ROWS} rows"
QUANTIZED = "8-bit matmuls, whose scales depend on more than a sample"


class Axes(NamedTuple):
    """The sampled positions along K and N."""

    inputs: Sequence[int]
    outputs: Sequence[int]


def runs_of(counts: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise([0, *accumulate(counts)])]


def wanted(inspector: Inspector, operator: str, call: Call) -> bool:
    """Where the chosen call records no gradients, as under full recompute, one that does is sampled too."""
    if _is_discarded_rerun():
        return False
    tensors = [value for value in call.arguments.values() if isinstance(value, Tensor)]
    rows = [operator]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        rows.append(f"{operator} gradients")
    chosen = [inspector.wants(row, tensors[0].device) for row in rows]
    if not any(chosen) or not all(tensor.numel() for tensor in tensors):
        return False
    for row in rows:
        inspector.schedule.taken(row)
    return True


def _is_discarded_rerun() -> bool:
    """torch's own checkpoint reruns a function only for what it saves, and stops it early. torch 2.7 cannot tell."""
    innermost_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    if innermost_hooks is None or torch._C._current_graph_task_id() == -1:
        return False
    hooks = innermost_hooks(True)
    return hooks is not None and getattr(hooks[0], "__qualname__", "").startswith("_recomputation_hook")


class Stages:
    """Follows one call, and submits its gradients when the backward pass that computed them ends."""

    def __init__(self, inspector: Inspector, sample: Sample, axes: Mapping[str, Axes], judge_gradients: Judge) -> None:
        self._inspector, self._sample, self._axes, self._judge = inspector, sample, axes, judge_gradients
        self._settings, self._tensors = sample.case.settings, sample.case.tensors
        self._row = f"{sample.case.operator} gradients"
        self._in_backward = self._ended = False

    def on_product(self, stage: Call) -> None:
        layer, _, method = stage.operator.partition(".")
        if method == "forward":
            self._inspector.guarded(self._sample.case.operator, self._note_map)(layer, method, stage)
        elif method == "dgrad":
            self.of_backward(self._note_map)(layer, method, stage)
        else:
            self.of_backward(self._note_wgrad)(layer, stage)

    def of_backward(self, note: Callable[..., object]) -> Callable[..., None]:
        """Guards `note`. A graph that is kept may be run again, and only its first pass is sampled."""

        def run(*arguments: Any) -> None:
            if not self._in_backward:
                self._in_backward = True
                torch.autograd.Variable._execution_engine.queue_callback(self._inspector.guarded(self._row, self._end))
            if not self._ended:
                note(*arguments)

        return self._inspector.guarded(self._row, run)

    def can_sum(self, rows: int) -> bool:
        if rows > MOST_SUMMED_ROWS:
            self._inspector.pass_over(self._row, TOO_MANY_ROWS)
        return rows <= MOST_SUMMED_ROWS

    def _end(self) -> None:
        self._ended = True
        self._inspector.submit(self._row, self._sample, self._judge)

    def _by_expert(self, weight: Tensor) -> list[Tensor]:
        """The sampled experts' [K, N]."""
        return [weight.t()] if weight.dim() == 2 else [weight[expert] for expert in self._settings["experts"]]

    def _note_map(self, layer: str, method: str, stage: Call) -> None:
        name, rows, forward = f"{layer}.{method}", self._settings["rows"], method == "forward"
        self._tensors[f"{name}.left"] = sampling.take(stage.arguments["x" if forward else "grad"], 0, rows)
        if not self._settings["quantized"]:
            columns = self._axes[layer].outputs if forward else self._axes[layer].inputs
            weights = [weight if forward else weight.t() for weight in self._by_expert(stage.arguments["weight"])]
            self._tensors[f"{name}.right"] = torch.stack([sampling.take(weight, 1, columns) for weight in weights])
            self._tensors[f"{name}.columns"] = torch.tensor(columns, device="cpu")
            if (bias := stage.arguments.get("bias")) is not None:
                self._tensors[f"{name}.bias"] = sampling.take(bias, 0, columns)

        def note_result(result: Tensor) -> None:
            self._tensors[f"{name}.result"] = sampling.take(result, 0, rows)

        stage.after(self._inspector.guarded(self._sample.case.operator if forward else self._row, note_result))

    def _note_wgrad(self, layer: str, stage: Call) -> None:
        name, axes, settings = f"{layer}.wgrad", self._axes[layer], self._settings
        x, grad, main_grad = stage.arguments["x"], stage.arguments["grad"], stage.arguments.get("main_grad")
        self._tensors[f"{layer}.grad"] = sampling.take(grad, 0, settings["rows"])
        runs = [runs_of(settings["counts"])[expert] for expert in settings["experts"]]
        if settings["quantized"] or not self.can_sum(sum(run.stop - run.start for run in runs)):
            return

        def corner(whole: Tensor) -> Tensor:
            parts = [sampling.take(weight, 0, axes.inputs)[:, axes.outputs] for weight in self._by_expert(whole)]
            return torch.stack(parts)

        def note_result(result: Tensor | None) -> None:
            self._tensors[f"{name}.result"] = corner(stage.arguments["main_grad"] if result is None else result)

        for side, operand, columns in (("left", x, axes.inputs), ("right", grad, axes.outputs)):
            parts = [sampling.take(operand[run], 1, columns) for run in runs if run.stop > run.start]
            self._tensors[f"{name}.{side}"] = torch.cat(parts)
        if main_grad is not None:
            self._tensors[f"{name}.earlier"] = corner(main_grad)
        stage.after(self._inspector.guarded(self._row, note_result))


def judge_map(case: Case, verdict: Verdict, name: str) -> None:
    """A forward product or a dgrad, if it ran."""
    left, right, bias, result = (case.tensors.get(f"{name}.{part}") for part in ("left", "right", "bias", "result"))
    if left is None or result is None:
        return
    if right is None:
        verdict.passed_over.add(QUANTIZED)
    elif verdict.can_judge(left, right, bias):
        rows, weights = Bounded.exact(left), Bounded.exact(right)
        runs = runs_of(case.settings["sampled_counts"])
        bound = Bounded.cat([rows[run] @ weights[index] for index, run in enumerate(runs)]).rounded(left.dtype)
        if bias is not None:
            bound = _added(bound, bias, left.shape[1])
        verdict.within(name, result[:, case.tensors[f"{name}.columns"]], bound.value, bound, like=left)


def judge_wgrad(case: Case, verdict: Verdict, name: str) -> None:
    parts = ("left", "right", "earlier", "result")
    left, right, earlier, result = (case.tensors.get(f"{name}.{part}") for part in parts)
    if left is None or right is None or result is None or not verdict.can_judge(left, right, earlier):
        return
    x, grad = Bounded.exact(left), Bounded.exact(right)
    counts = [case.settings["counts"][expert] for expert in case.settings["experts"]]
    like = left if earlier is None else earlier
    bound = Bounded.stack([x[run].transposed() @ grad[run] for run in runs_of(counts)]).rounded(like.dtype)
    if earlier is not None:
        bound = _added(bound, earlier, max(counts))
    verdict.within(name, result, bound.value, bound, like)


def recomputed_rows(case: Case, layer: str) -> Tensor | None:
    """The sampled rows and columns of a map's input, if backward has computed that again for the weight's gradient."""
    settings, left = case.settings, case.tensors.get(f"{layer}.wgrad.left")
    if left is None or not settings["recompute"]:
        return None
    in_call = [runs_of(settings["counts"])[expert] for expert in settings["experts"]]
    in_left = runs_of([run.stop - run.start for run in in_call])
    places = zip(in_call, in_left, runs_of(settings["sampled_counts"]), strict=True)
    return left[[row - run.start + kept.start for run, kept, own in places for row in settings["rows"][own]]]


def _added(product: Bounded, start: Tensor, terms: int) -> Bounded:
    """The accumulator may start from `start`, which then goes through every addition."""
    return (product + Bounded.exact(start).rounded(WORKING_DTYPE, terms)).rounded(start.dtype)
