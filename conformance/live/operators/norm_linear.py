"""`norm_linear`, and the fused norm alone, on a few of this rank's own rows. No rank asks another for anything.

Shapes: R sampled rows, K input features, C sampled columns.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

import mindspeed_ref
from conformance.bounds import Bounded
from conformance.bounds.norm_linear import norm_linear_bounds
from conformance.differentiate import differentiate, differentiate_exactly
from conformance.live import names, sampling
from conformance.live.case import Case
from conformance.live.inspector import Inspector
from conformance.live.operators.products import QUANTIZED, Axes, Stages, judge_map, judge_wgrad, recomputed_rows, wanted
from conformance.live.verdict import Verdict
from conformance.run.subject import Subject
from mindspeed_npu.observers import Call

_FORMULA = ("norm", "eps", "zero_centered_gamma")
_NORM_INPUTS = ("x", "norm_weight", "norm_bias")
_INPUTS = (*_NORM_INPUTS, "weight", "bias")


def samplers(inspector: Inspector) -> dict[str, Callable[[Call], object]]:
    def on_call(call: Call) -> None:
        if wanted(inspector, call.operator, call):
            inspector.guarded(call.operator, _begin)(inspector, call)

    return {"norm_linear": on_call, "norm": on_call}


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _begin(inspector: Inspector, call: Call) -> None:
    operator, arguments, random = call.operator, call.arguments, inspector.random
    x, weight, bias = _as_rows(arguments["x"]), arguments.get("weight"), arguments.get("bias")
    group = arguments["group"] if arguments.get("sequence_parallel") else None
    # The linear map sees every rank's rows, in the order of the ranks.
    first, count = (0, len(x)) if group is None else (group.rank() * len(x), group.size() * len(x))
    own_rows = sampling.spread(len(x), sampling.ROWS, random)
    inputs = sampling.spread(x.shape[1], sampling.COLUMNS, random)
    outputs = inputs if weight is None else sampling.spread(len(weight), sampling.COLUMNS, random)
    rows = [first + row for row in own_rows]
    settings = {
        **{name: arguments[name] for name in _FORMULA},
        **{name: bool(arguments.get(name)) for name in ("recompute", "quantized")},
        "counts": [count],
        "experts": [0],
        "rows": rows,
        "sampled_counts": [len(rows)],
        "input_columns": inputs,
        "output_columns": outputs,
        "outputs": x.shape[1] if weight is None else len(weight),
    }
    sample = inspector.sample(operator, settings, x.device, names.of_running_module())
    tensors = sample.case.tensors
    tensors["x"] = sampling.take(x, 0, own_rows)
    tensors |= {name: sampling.host(arguments[name]) for name in _NORM_INPUTS[1:] if arguments[name] is not None}
    linear = {name: sampling.take(t, 0, outputs) for name, t in (("weight", weight), ("bias", bias)) if t is not None}
    stages = Stages(inspector, sample, {"linear": Axes(inputs, outputs)}, judge_gradients)
    note_norm = stages.of_backward(partial(_note_norm_backward, stages, tensors, own_rows, inputs))

    def after(output: Tensor) -> None:
        tensors["output"] = sampling.take(_as_rows(output), 0, rows)[:, outputs]
        # As autocast narrows them.
        tensors.update({name: tensor.to(output.dtype) for name, tensor in linear.items()})
        inspector.submit(operator, sample, judge_forward)

    call.follow(lambda stage: note_norm(stage) if stage.operator == "norm.backward" else stages.on_product(stage))
    call.after(inspector.guarded(operator, after))


def _note_norm_backward(
    stages: Stages, tensors: dict[str, Tensor], rows: list[int], columns: list[int], stage: Call
) -> None:
    arguments = stage.arguments
    tensors["normed.grad"] = sampling.take(arguments["grad"], 0, rows)
    if sums := stages.can_sum(len(arguments["grad"])):
        tensors.update({f"norm.{name}": sampling.take(arguments[name], 1, columns) for name in ("grad", "rows")})
        statistics = {name: arguments[name] for name in ("mean", "rstd") if arguments[name] is not None}
        tensors.update({f"norm.{name}": sampling.host(value).reshape(-1, 1) for name, value in statistics.items()})

    def note_results(results: tuple[Tensor, Tensor, Tensor | None]) -> None:
        tensors["x.grad"] = sampling.take(results[0], 0, rows)
        for name, grad in zip(_NORM_INPUTS[1:], results[1:], strict=True):
            if sums and grad is not None:
                tensors[f"{name}.grad"] = sampling.take(grad, 0, columns)

    stage.after(stages.of_backward(note_results))


def _exact(case: Case, inputs: Mapping[str, Tensor | None], upstream: Tensor) -> Any:
    formula = {name: case.settings[name] for name in _FORMULA}
    inputs = {name: inputs.get(name) for name in _INPUTS}
    oracle = differentiate_exactly(partial(mindspeed_ref.norm_linear, **formula), inputs, upstream)
    return oracle, norm_linear_bounds(inputs, upstream, **formula)


def _picker(case: Case) -> Tensor:
    """The weight [C, K] that picks the sampled input columns, and so makes `norm_linear` the norm alone."""
    width = case.tensors["x"].shape[1]
    picked = torch.tensor(case.settings["input_columns"])[:, None] == torch.arange(width)
    return picked.to(case.tensors["output"].dtype)


def _judge_norm(case: Case, verdict: Verdict, name: str, actual: Tensor) -> None:
    x, output = case.tensors["x"], case.tensors["output"]
    norm = {part: case.tensors.get(part) for part in _NORM_INPUTS}
    oracle, bounds = _exact(case, {**norm, "weight": _picker(case)}, x.new_zeros(actual.shape))
    # Autocast rounds the normed rows once more, and its dtype may be the finer one.
    bound = bounds["output"] if output.dtype == x.dtype else bounds["output"].rounded(output.dtype)
    verdict.within(name, actual, oracle["output"], bound, like=output)


def judge_forward(case: Case, verdict: Verdict) -> None:
    tensors, output = case.tensors, case.tensors["output"]
    norm = {name: tensors.get(name) for name in _NORM_INPUTS}
    alone, normed = case.operator == "norm", tensors.get("linear.forward.left")
    if not verdict.can_judge(*norm.values()):
        return
    if alone or normed is not None:
        _judge_norm(case, verdict, "norm", output if normed is None else normed[:, case.settings["input_columns"]])
    judge_map(case, verdict, "linear.forward")
    if case.settings["quantized"]:
        verdict.passed_over.add(QUANTIZED)
    elif normed is not None:
        product = tensors["linear.forward.result"][:, case.settings["output_columns"]]
        verdict.identical("output", output, product, any_nan=True)
    elif not alone and verdict.can_judge(tensors["weight"], tensors.get("bias")):
        # The matmul was fused with its gather, so only the whole chain can be seen.
        oracle, bounds = _exact(case, tensors, torch.zeros_like(output))
        verdict.within("output", output, oracle["output"], bounds["output"], like=output)


def judge_gradients(case: Case, verdict: Verdict) -> None:
    tensors, x = case.tensors, case.tensors["x"]
    judge_map(case, verdict, "linear.dgrad")
    judge_wgrad(case, verdict, "linear.wgrad")
    norm = {name: tensors.get(name) for name in _NORM_INPUTS}
    if (again := recomputed_rows(case, "linear")) is not None and verdict.can_judge(*norm.values()):
        _judge_norm(case, verdict, "the recomputed norm", again)
    if "x.grad" in tensors and verdict.can_judge(*norm.values(), tensors["normed.grad"]):
        # With the identity as upstream gradient, the weight is the gradient of the normed rows.
        oracle, bounds = _exact(case, {**norm, "weight": tensors["normed.grad"]}, torch.eye(len(x), dtype=x.dtype))
        verdict.within("x.grad", tensors["x.grad"], oracle["x.grad"], bounds["x.grad"], like=x)
    if "norm_weight.grad" in tensors:
        _judge_parameter_gradients(tensors, verdict)


def _judge_parameter_gradients(tensors: Mapping[str, Tensor], verdict: Verdict) -> None:
    """From the run's own statistics, since they would take every row whole. Roundings are as in the gate's bounds."""
    given = {name: tensors.get(f"norm.{name}") for name in ("grad", "rows", "mean", "rstd")}
    if not verdict.can_judge(*given.values()):
        return
    exact, dtype = {name: Bounded.exact(t) for name, t in given.items() if t is not None}, tensors["x"].dtype
    centered = exact["rows"] - exact["mean"].rounded(dtype) if "mean" in exact else exact["rows"]
    unit = (centered * exact["rstd"].rounded(dtype)).rounded(dtype)
    for name, terms in (("norm_weight.grad", (exact["grad"] * unit).rounded(dtype)), ("norm_bias.grad", exact["grad"])):
        if name in tensors:
            bound = terms.rounded(dtype).sum(0).rounded(dtype)
            verdict.within(name, tensors[name], bound.value, bound, like=tensors[name])


def _places(case: Case) -> dict[str, tuple[Any, ...]]:
    rows, columns = torch.tensor(case.settings["rows"]), torch.tensor(case.settings["output_columns"])
    linear = {
        "weight": (columns,),
        "bias": (columns,),
        **dict.fromkeys(("upstream", "output"), (rows[:, None], columns)),
    }
    return {"x": (rows,), "norm_weight": (...,), "norm_bias": (...,), **linear}


def _dtype(case: Case) -> torch.dtype:
    """That of the rebuilt inputs. Where autocast had mixed them, fp32 holds them all."""
    dtypes = {case.tensors[name].dtype for name in (*_NORM_INPUTS, "output") if name in case.tensors}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def nbytes(case: Case) -> int:
    rows, width, outputs = sum(case.settings["counts"]), case.tensors["x"].shape[1], case.settings["outputs"]
    return int(rows * (width + outputs) + outputs * width) * _dtype(case).itemsize


def inputs(case: Case) -> dict[str, Tensor]:
    """The call at its real size, on one rank. Other rows repeat the sample; other weights and gradients are zero."""
    settings, tensors, places = case.settings, case.tensors, _places(case)
    arrived = tensors.get("normed.grad" if case.operator == "norm" else "linear.grad", tensors.get("linear.dgrad.left"))
    arrived = None if arrived is None else arrived[:, settings["output_columns"]]
    parts = {"weight": _picker(case), "upstream": sampling.upstream_like(arrived, tensors["output"])}
    parts |= {name: tensors[name].nan_to_num(0, 0, 0) for name in _INPUTS if name in tensors}
    (count,), x, outputs = settings["counts"], parts["x"].to(_dtype(case)), settings["outputs"]
    shapes = {"weight": (outputs, x.shape[1]), "bias": (outputs,), "upstream": (count, outputs)}
    given = {"x": x[torch.arange(count) % len(x)]}
    for name, part in parts.items():
        dtype = part.dtype if name == "upstream" else x.dtype
        if name != "x":
            given[name] = torch.zeros(shapes.get(name, part.shape), dtype=dtype)
        given[name][places[name]] = part.to(dtype)
    return given


def replay(subject: Subject, case: Case, given: dict[str, Tensor], verdict: Verdict) -> None:
    places, narrow = _places(case), given["upstream"].dtype
    options = {name: case.settings[name] for name in (*_FORMULA, "recompute")}

    def operator(**tensors: Tensor | None) -> Any:
        with nullcontext() if narrow == given["x"].dtype else torch.autocast(subject.device.type, narrow):
            return subject.impl.norm_linear(**tensors, **options)

    for variant in ("", " (one term a sum)"):
        if variant:
            _thin_out(case, given["weight"], places["weight"])
        results = differentiate(
            operator, {name: given.get(name) for name in _INPUTS}, given["upstream"], subject.device
        )
        part = {name: tensor[places[name]] for name, tensor in given.items()}
        oracle, bounds = _exact(case, part, part["upstream"])
        for name, exact in oracle.items():
            source, result = name.removesuffix(".grad"), results[name]
            actual = None if result is None else result[places[source]]
            verdict.within(name + variant, actual, exact, bounds[name], like=part.get(source, part["upstream"]))


def _thin_out(case: Case, weight: Tensor, place: tuple[Any, ...]) -> None:
    """Leaves one weight in each row. The bound of a chain grows with its sums, and hides a small error."""
    picker = _picker(case)
    weight[place] *= picker[torch.linspace(0, len(picker) - 1, len(place[0])).round().long()].to(weight.dtype)
