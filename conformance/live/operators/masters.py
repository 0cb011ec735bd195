"""Split, merge and the one-pass AdamW, on a few windows of one piece of one parameter or buffer."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

import mindspeed_ref
from conformance.bounds import Bounded
from conformance.bounds.adamw import adamw
from conformance.live import names, sampling
from conformance.live.case import Case
from conformance.live.inspector import Inspector, Judge
from conformance.live.verdict import Verdict
from conformance.run.subject import Subject
from mindspeed_npu.observers import Call

_WINDOW = 1024
_CARRIES_PER_WORD = 16
_SPLIT, _MOMENTS = ("weight", "low", "carries"), ("exp_avg", "exp_avg_sq")


def samplers(inspector: Inspector) -> dict[str, Callable[[Call], object]]:
    return {
        "split_master": partial(_on_call, inspector, "split_master", ("master",), _SPLIT, judge_split),
        "merge_master": partial(_on_call, inspector, "merge_master", _SPLIT, ("master",), judge_merge),
        "adamw": partial(
            _on_call, inspector, "MasterAdamW", (*_SPLIT, *_MOMENTS, "grad"), (*_SPLIT, *_MOMENTS), judge_adamw
        ),
    }


def _on_call(
    inspector: Inspector, operator: str, read: tuple[str, ...], written: tuple[str, ...], judge: Judge, call: Call
) -> None:
    arguments, weight = call.arguments, call.arguments["weight"]
    if not inspector.wants(operator, weight.device):
        return
    inspector.schedule.taken(operator)

    def before() -> None:
        windows = sampling.windows(len(weight), _WINDOW, inspector.random)
        settings: dict[str, Any] = {"count": len(weight), "windows": windows}
        if step := arguments.get("step"):
            group = {"lr": step.lr, "betas": [step.beta1, step.beta2], "eps": step.eps}
            settings |= {"step": step.number, "group": {**group, "weight_decay": step.weight_decay}}
        module = partial(names.of_memory, weight, arguments.get("master"))
        sample = inspector.sample(operator, settings, weight.device, module)
        sample.case.tensors |= {name: _take(name, arguments, windows) for name in read}

        def after(_: None) -> None:
            sample.case.tensors |= {f"new.{name}": _take(name, arguments, windows) for name in written}
            inspector.submit(operator, sample, judge)

        call.after(inspector.guarded(operator, after))

    inspector.guarded(operator, before)()


def _take(name: str, arguments: Mapping[str, Tensor], windows: sampling.Windows) -> Tensor:
    if name == "carries":
        windows = [(start // _CARRIES_PER_WORD, -(-stop // _CARRIES_PER_WORD)) for start, stop in windows]
    return sampling.take_windows(arguments[name], windows)


def _merged(tensors: Mapping[str, Tensor], prefix: str = "") -> Tensor:
    weight, low, carries = (tensors[prefix + name] for name in _SPLIT)
    return mindspeed_ref.merge_master(weight, torch.cat([low, carries]))


def _judge_parts(verdict: Verdict, master: Tensor, weight: Tensor, merged: Tensor) -> None:
    verdict.identical("weight", weight, master.bfloat16(), any_nan=True)
    verdict.identical("the master that weight and residual hold", merged, master)


def judge_split(case: Case, verdict: Verdict) -> None:
    _judge_parts(verdict, case.tensors["master"], case.tensors["new.weight"], _merged(case.tensors, "new."))


def judge_merge(case: Case, verdict: Verdict) -> None:
    verdict.identical("master", case.tensors["new.master"], _merged(case.tensors))


def judge_adamw(case: Case, verdict: Verdict) -> None:
    before = {**case.tensors, "master": _merged(case.tensors)}
    after = {name: case.tensors[f"new.{name}"] for name in _MOMENTS} | {"master": _merged(case.tensors, "new.")}
    _judge_step(verdict, case.settings, before, after)


def _judge_step(
    verdict: Verdict, settings: Mapping[str, Any], before: Mapping[str, Tensor], after: Mapping[str, Tensor]
) -> None:
    exact = {name: Bounded.exact(before[name]) for name in ("master", "grad", *_MOMENTS)}
    first, second = (exact[name] for name in _MOMENTS)
    master, moments = adamw(exact["master"], (first, second), exact["grad"], settings["step"], settings["group"])

    param = exact["master"].value.clone()
    param.grad = exact["grad"].value
    oracle = mindspeed_ref.MasterAdamW([param], **settings["group"])
    oracle.state[param] = {"step": settings["step"] - 1, "exp_avg": first.value, "exp_avg_sq": second.value}
    # Past torch's wrapper, which would call the run's optimizer hooks, and the watch's own.
    inspect.unwrap(mindspeed_ref.MasterAdamW.step)(oracle)
    for name, bound in zip(("master", *_MOMENTS), (master, *moments), strict=True):
        verdict.within(name, after[name], oracle.state[param][name], bound, like=before["master"])


def nbytes(case: Case) -> int:
    return int(case.settings["count"]) * torch.float32.itemsize * (4 if case.operator == "MasterAdamW" else 1)


def inputs(case: Case) -> dict[str, Tensor]:
    tensors = {"master": case.tensors["master"] if case.operator == "split_master" else _merged(case.tensors)}
    tensors |= {name: case.tensors[name] for name in ("grad", *_MOMENTS) if case.operator == "MasterAdamW"}
    windows, count = case.settings["windows"], case.settings["count"]
    return {name: sampling.restore_windows(tensor, windows, count) for name, tensor in tensors.items()}


def replay_split(subject: Subject, case: Case, given: dict[str, Tensor], verdict: Verdict) -> None:
    """A residual means something only to the implementation that made it, so a merge is replayed from its master."""
    weight, residual = subject.impl.split_master(subject.place(given["master"]))
    _judge_parts(verdict, given["master"], weight, subject.impl.merge_master(weight, residual))


def replay_adamw(subject: Subject, case: Case, given: dict[str, Tensor], verdict: Verdict) -> None:
    settings = case.settings
    param: Any = torch.nn.Parameter(subject.place(given["master"].bfloat16()))
    optimizer = subject.impl.MasterAdamW([param], **{**settings["group"], "betas": tuple(settings["group"]["betas"])})
    state = {"step": settings["step"] - 1, **{name: given[name].clone() for name in ("master", *_MOMENTS)}}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: state}})
    param.main_grad = subject.place(given["grad"])
    optimizer.step()
    after = optimizer.state_dict()["state"][0]
    sample = partial(sampling.take_windows, runs=settings["windows"])
    before = {name: sample(tensor) for name, tensor in given.items()}
    _judge_step(verdict, settings, before, {name: sample(after[name]) for name in ("master", *_MOMENTS)})
