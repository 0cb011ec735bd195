"""`grouped_mlp`, on a few rows of a few experts, stage by stage.

Shapes: R sampled rows, S sampled experts, H hidden width, F inner width, J sampled inner columns.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from random import Random
from typing import Any

import torch
from torch import Tensor

import mindspeed_ref
from conformance.bounds.grouped_mlp import grouped_mlp_bounds
from conformance.differentiate import differentiate, differentiate_exactly
from conformance.live import names, sampling
from conformance.live.case import Case
from conformance.live.inspector import Inspector
from conformance.live.operators.products import Axes, Stages, judge_map, judge_wgrad, recomputed_rows, runs_of, wanted
from conformance.live.verdict import Verdict
from conformance.run.subject import Subject
from mindspeed_npu.observers import Call

_OPERATOR = "grouped_mlp"
_BUSY_EXPERTS = 3
_INPUTS = ("tokens", "w1", "w2", "probs")
EXCHANGED = "matmuls that are fused with the exchange of tokens"
OWN_ACTIVATION = "biases and activations that are the model's own code"


def samplers(inspector: Inspector) -> dict[str, Callable[[Call], object]]:
    begin = inspector.guarded(_OPERATOR, partial(_begin, inspector))
    return {_OPERATOR: lambda call: wanted(inspector, _OPERATOR, call) and begin(call)}


def _choose_rows(counts: Sequence[int], random: Random) -> dict[str, list[int]]:
    """An idle expert is sampled too: a kernel may leave its gradient unwritten."""
    busy, idle = ([expert for expert, count in enumerate(counts) if bool(count) is wish] for wish in (True, False))
    experts = sorted([*(busy[index] for index in sampling.spread(len(busy), _BUSY_EXPERTS, random)), *idle[-1:]])
    starts, most = [run.start for run in runs_of(counts)], sampling.ROWS // _BUSY_EXPERTS
    rows = [[starts[expert] + row for row in sampling.spread(counts[expert], most, random)] for expert in experts]
    return {"experts": experts, "sampled_counts": list(map(len, rows)), "rows": [row for own in rows for row in own]}


def _projected(settings: dict[str, Any]) -> list[int]:
    """The columns of w1 that lead to the sampled inner columns: a gate's, then an up projection's."""
    starts = range(0, settings["w1_shape"][2], settings["w2_shape"][1])
    return [start + column for start in starts for column in settings["inner_columns"]]


def _begin(inspector: Inspector, call: Call) -> None:
    arguments, random = call.arguments, inspector.random
    tokens, w1, w2, probs = (arguments[name] for name in _INPUTS)
    if arguments["tokens_per_expert"] is None:
        inspector.pass_over(_OPERATOR, EXCHANGED)
        return
    counts = arguments["tokens_per_expert"].tolist()
    settings = {
        **{name: arguments[name] for name in ("activation", "recompute", "quantized")},
        "counts": counts,
        "w1_shape": list(w1.shape),
        "w2_shape": list(w2.shape),
        **_choose_rows(counts, random),
        "hidden_columns": sampling.spread(w2.shape[2], sampling.COLUMNS, random),
        "inner_columns": sampling.spread(w2.shape[1], sampling.COLUMNS, random),
    }
    sample = inspector.sample(_OPERATOR, settings, tokens.device, names.of_running_module())
    rows, hidden, inner = settings["rows"], settings["hidden_columns"], settings["inner_columns"]
    tensors, projected = sample.case.tensors, _projected(settings)
    tensors["tokens"] = sampling.take(tokens, 0, rows)
    tensors["w1"] = torch.stack([sampling.take(w1[expert], 1, projected) for expert in settings["experts"]])
    tensors["w2"] = torch.stack([sampling.take(w2[expert], 0, inner) for expert in settings["experts"]])
    if probs is not None:
        tensors["probs"] = sampling.take(probs, 0, rows)
    stages = Stages(inspector, sample, {"fc1": Axes(hidden, projected), "fc2": Axes(inner, hidden)}, judge_gradients)

    def note_probs_grad(position: int, grads: Sequence[Tensor | None], _: object) -> None:
        if (grad := grads[position]) is not None:
            tensors["probs.grad"] = sampling.take(grad, 0, rows)

    def after(output: Tensor) -> None:
        tensors["output"] = sampling.take(output, 0, rows)
        if probs is not None and probs.requires_grad and (found := _consumer(output, probs)):
            found[0].register_hook(partial(stages.of_backward(note_probs_grad), found[1]))
        inspector.submit(_OPERATOR, sample, judge_forward)

    call.follow(stages.on_product)
    call.after(inspector.guarded(_OPERATOR, after))


def _consumer(output: Tensor, tensor: Tensor) -> tuple[Any, int] | None:
    """The node nearest to `output` that reads `tensor`, and where. The tensor's own hook would see other uses too."""
    nodes: list[Any] = [output.grad_fn] if output.grad_fn else []
    for node in nodes:
        for position, (source, number) in enumerate(node.next_functions):
            if source is None:
                continue
            if (source, number) == (tensor.grad_fn, tensor.output_nr) or getattr(source, "variable", None) is tensor:
                return node, position
            if source not in nodes:
                nodes.append(source)
    return None


def _exact(inputs: dict[str, Any], counts: Sequence[int], activation: str, upstream: Tensor) -> Any:
    formula = partial(mindspeed_ref.grouped_mlp, tokens_per_expert=torch.tensor(counts), activation=activation)
    return differentiate_exactly(formula, inputs, upstream), grouped_mlp_bounds(inputs, counts, activation, upstream)


def _exact_activation(case: Case, inner_grad: Tensor) -> Any:
    """The activation alone, as a whole `grouped_mlp` whose tokens and upstream gradient are the identity.

    Then w1 is the activation's input, w2 the gradient of its output, and their gradients are what it computes.
    """
    hidden = case.tensors["fc1.forward.result"]
    identity = torch.eye(len(hidden), dtype=hidden.dtype)
    inputs = {"tokens": identity, "w1": hidden[None], "w2": inner_grad.t()[None], "probs": case.tensors.get("probs")}
    return _exact(inputs, [len(hidden)], case.settings["activation"], identity)


def judge_forward(case: Case, verdict: Verdict) -> None:
    tensors = case.tensors
    hidden, inner = tensors["fc1.forward.result"], tensors["fc2.forward.left"]
    judge_map(case, verdict, "fc1.forward")
    if case.settings["activation"] is None:
        verdict.passed_over.add(OWN_ACTIVATION)
    elif verdict.can_judge(hidden, tensors.get("probs")):
        oracle, bounds = _exact_activation(case, torch.zeros_like(inner))
        verdict.within("activation", inner, oracle["w2.grad"][0].t(), bounds["w2.grad"][0].transposed(), like=hidden)
    judge_map(case, verdict, "fc2.forward")
    if verdict.compared:
        verdict.identical("output", tensors["output"], tensors["fc2.forward.result"], any_nan=True)


def judge_gradients(case: Case, verdict: Verdict) -> None:
    tensors, hidden = case.tensors, case.tensors["fc1.forward.result"]
    judge_map(case, verdict, "fc2.dgrad")
    judge_wgrad(case, verdict, "fc2.wgrad")
    inner_grad = tensors.get("fc2.dgrad.result")
    if (
        case.settings["activation"]
        and inner_grad is not None
        and verdict.can_judge(hidden, tensors.get("probs"), inner_grad)
    ):
        oracle, bounds = _exact_activation(case, inner_grad)
        if (again := recomputed_rows(case, "fc2")) is not None:
            inner = case.settings["inner_columns"]
            exact, bound = oracle["w2.grad"][0][inner].t(), bounds["w2.grad"][0][inner].transposed()
            verdict.within("the recomputed activation", again, exact, bound, like=hidden)
        if (grad := tensors.get("fc1.dgrad.left", tensors.get("fc1.grad"))) is not None:
            verdict.within("activation.backward", grad, oracle["w1.grad"][0], bounds["w1.grad"][0], like=hidden)
        if (grad := tensors.get("probs.grad")) is not None:
            verdict.within("probs.grad", grad, oracle["probs.grad"], bounds["probs.grad"], like=tensors["probs"])
    judge_map(case, verdict, "fc1.dgrad")
    judge_wgrad(case, verdict, "fc1.wgrad")


def _places(case: Case) -> dict[str, tuple[Any, ...]]:
    """Where each sampled input lies in its whole tensor."""
    settings = case.settings
    experts, hidden = torch.tensor(settings["experts"])[:, None, None], torch.arange(settings["w2_shape"][2])
    inner, projected = torch.tensor(settings["inner_columns"]), torch.tensor(_projected(settings))
    rows = dict.fromkeys(("tokens", "probs", "upstream", "output"), (torch.tensor(settings["rows"]),))
    return {**rows, "w1": (experts, hidden[:, None], projected), "w2": (experts, inner[:, None], hidden)}


def nbytes(case: Case) -> int:
    w1, w2, rows = case.settings["w1_shape"], case.settings["w2_shape"], sum(case.settings["counts"])
    if w1[2] > 2 * w2[1]:
        raise ValueError("w1_shape does not fit w2_shape")
    return int(prod(w1) + prod(w2) + rows * (2 * case.tensors["tokens"].shape[1] + w1[2])) * case.tensors["w1"].itemsize


def inputs(case: Case) -> dict[str, Tensor]:
    """The call at its real size, with zeros around the sample. They add nothing to any sum."""
    settings, tensors, places = case.settings, case.tensors, _places(case)
    upstream = sampling.upstream_like(tensors.get("fc2.dgrad.left", tensors.get("fc2.grad")), tensors["output"])
    parts = {name: tensors[name] for name in _INPUTS if name in tensors} | {"upstream": upstream}
    given = {}
    for name, part in parts.items():
        given[name] = part.new_zeros(settings.get(f"{name}_shape") or (sum(settings["counts"]), *part.shape[1:]))
        given[name][places[name]] = part.nan_to_num(0, 0, 0)
    return given


def replay(subject: Subject, case: Case, given: dict[str, Tensor], verdict: Verdict) -> None:
    settings, places = case.settings, _places(case)
    # Any activation of the same widths can stand between the matmuls for the model's own.
    activation = settings["activation"] or ("gelu" if settings["w1_shape"][2] == settings["w2_shape"][1] else "swiglu")
    options = {"activation": activation, "recompute": settings["recompute"]}
    operator = partial(subject.impl.grouped_mlp, tokens_per_expert=torch.tensor(settings["counts"]), **options)
    whole = {name: given.get(name) for name in _INPUTS}
    for variant in ("", " (one term a sum)"):
        if variant:
            _thin_out(given["w2"], places["w2"])
        results = differentiate(operator, whole, given["upstream"], subject.device)
        part = {name: tensor[places[name]] for name, tensor in given.items()}
        upstream = part.pop("upstream")
        oracle, bounds = _exact(part, settings["sampled_counts"], activation, upstream)
        for name, exact in oracle.items():
            source, result = name.removesuffix(".grad"), results[name]
            actual = None if result is None else result[places[source]]
            verdict.within(name + variant, actual, exact, bounds[name], like=part.get(source, upstream))


def _thin_out(w2: Tensor, place: tuple[Any, ...]) -> None:
    """Leaves one weight in each column. The bound of a chain grows with its sums, and hides a small error."""
    rows, columns = torch.arange(len(place[1])), place[2]
    w2[place] *= rows[:, None] == columns % len(rows)
