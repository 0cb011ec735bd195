"""The arithmetic of `MasterAdamW`."""

import math
from dataclasses import dataclass, field

import torch
from hypothesis import strategies as st

import mindspeed_ref
from conformance import tolerances
from conformance.compare import assert_identical, assert_statistics
from conformance.contract import contract
from conformance.contracts.master_weights.judge import Judge
from conformance.differentiate import poisoned_memory, unchanged
from conformance.strategies import SPECIALS, Fill, fills, sizes

NAMES = ("master-weights", "MasterAdamW")
DEFAULTS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1e-2}
UNUSUAL = {"lr": 0.25, "betas": (0.5, 0.75), "eps": 0.125, "weight_decay": 0.5}


@dataclass(frozen=True)
class Param:
    shape: tuple[int, ...]
    weights: Fill = field(default_factory=Fill)
    grads: Fill = field(default_factory=Fill)
    # Per step: "grad", "main_grad" (fp32, beside a `grad` of NaN), "bf16_main_grad", or None for no gradient.
    sources: tuple[str | None, ...] = ("grad", "main_grad", "grad")
    # Overrides for a group of its own.
    group: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    params: tuple[Param, ...]
    settings: dict = field(default_factory=dict)
    compress_state: bool = False


settings = st.fixed_dictionaries(
    {},
    optional={
        "lr": st.sampled_from((0.0, 1e-6, 0.03, 1.0)),
        "betas": st.tuples(st.sampled_from((0.0, 0.3, 0.95)), st.sampled_from((0.0, 0.6, 0.95, 0.9999))),
        "eps": st.sampled_from((0.0, 1e-15, 1e-4, 1.0)),
        "weight_decay": st.sampled_from((0.0, 0.1, 1.0)),
    },
)
params = st.builds(
    Param,
    st.one_of(st.tuples(sizes(4200)), st.lists(sizes(9), max_size=3).map(tuple)),
    fills(specials=SPECIALS, scales=(1.0, 1e-4, 0.0)),
    fills(specials=SPECIALS, scales=(1.0, 1e-8, 1e4)),
    st.lists(st.sampled_from(("grad", "main_grad", "bf16_main_grad", None)), min_size=1, max_size=3).map(tuple),
    settings,
)
cases = st.builds(Case, st.lists(params, min_size=1, max_size=3).map(tuple), settings, st.booleans())
ALWAYS = [
    Case((Param((2049,), Fill(scale=0.0)),)),
    Case(
        (Param((65,), group={"lr": 0.01}, sources=(None, "grad", None, "main_grad")), Param((0,)), Param(())), UNUSUAL
    ),
    Case((Param((3, 43_777), Fill(layout="transposed"), Fill(layout="padded_rows", specials=SPECIALS)),), {}, True),
    Case((Param((17,), grads=Fill(scale=1e-8), sources=("bf16_main_grad",) * 12),)),
    Case((Param((5,)),), {"betas": (0.9, 1 - 1e-9)}),
]


def give_gradient(subject, param, spec, step):
    """Returns the gradient that the step must read, on the host."""
    source = spec.sources[step] if step < len(spec.sources) else None
    param.grad = None
    vars(param).pop("main_grad", None)
    if source is None:
        return None
    grad = spec.grads.make(spec.shape, torch.float32 if source == "main_grad" else torch.bfloat16, salt=step + 1)
    if source == "grad":
        param.grad = subject.place(grad)
    else:
        param.grad, param.main_grad = torch.full_like(param, math.nan), subject.place(grad)
    return grad


def check_steps(subject, case, package):
    weights = [spec.weights.make(spec.shape, torch.bfloat16) for spec in case.params]
    params = [subject.place(weight).requires_grad_() for weight in weights]
    pairs = list(zip(params, case.params, strict=True))
    groups = [{"params": [param], **spec.group} for param, spec in pairs if spec.group]
    if plain := [param for param, spec in pairs if not spec.group]:
        groups.append({"params": plain})
    optimizer = package.MasterAdamW(groups, **case.settings, compress_state=case.compress_state)
    judges = [Judge(spec.shape, {**DEFAULTS, **case.settings, **spec.group}) for spec in case.params]
    masters = [weight.float() for weight in weights]
    for param, master in zip(params, masters, strict=True):
        assert_identical("first master", optimizer.master(param), master, any_nan=True)

    for step in range(max(len(spec.sources) for spec in case.params)):
        grads = [give_gradient(subject, param, spec, step) for param, spec in pairs]
        given = {f"gradient {i}": getattr(p, "main_grad", p.grad) for i, p in enumerate(params) if p.grad is not None}
        with unchanged(given), poisoned_memory():
            optimizer.step()
        for index, (param, judge) in enumerate(zip(params, judges, strict=True)):
            master = optimizer.master(param).to("cpu", copy=True)
            judge.judge(f"master {index} at step {step + 1}", masters[index], grads[index], master)
            assert_identical(f"weight {index} at step {step + 1}", param, master.bfloat16(), any_nan=True)
            masters[index] = master


@contract(*NAMES, portable=True, examples=30, cases=cases, always=ALWAYS)
def test_each_step_is_within_the_bound(subject, case):
    check_steps(subject, case, subject.impl)


@contract(*NAMES, portable=True)
def test_masters_are_as_accurate_as_fp32(subject):
    shape = (tolerances.STATISTICAL_ROWS, 33)
    weight = Fill(subject.seed).make(shape, torch.bfloat16)
    params = [subject.place(weight), weight.double(), weight.clone()]
    packages = (subject.impl, mindspeed_ref, mindspeed_ref)
    # These settings are exact in fp32, so that how a kernel holds them does not count.
    settings = {"lr": 2**-10, "betas": (0.875, 1 - 2**-7), "weight_decay": 2**-3}
    optimizers = [package.MasterAdamW([param], **settings) for package, param in zip(packages, params, strict=True)]
    for step in range(4):
        for param, optimizer in zip(params, optimizers, strict=True):
            param.main_grad = Fill(subject.seed).make(shape, torch.float32, salt=step + 1).to(param.device)
            optimizer.step()
    assert_statistics("master", *(optimizer.master(p) for optimizer, p in zip(optimizers, params, strict=True)))


class TorchAdamW(torch.optim.AdamW):
    """torch's AdamW on fp32 copies, behind the interface of `MasterAdamW`."""

    def __init__(self, groups, *, compress_state, **settings):
        self.masters = {param: param.detach().float() for group in groups for param in group["params"]}
        super().__init__(
            [{**group, "params": [*map(self.masters.get, group["params"])]} for group in groups], **settings
        )

    def master(self, param):
        return self.masters[param]

    @torch.no_grad()
    def step(self):
        for param, master in self.masters.items():
            master.grad = None if param.grad is None else getattr(param, "main_grad", param.grad).float()
        super().step()
        for param, master in self.masters.items():
            param.copy_(master)


@contract(*NAMES, ours=True, devices=("cpu",), examples=5, cases=cases, always=ALWAYS)
def test_the_oracle_is_torchs_adamw_and_the_reference_meets_it(subject, case):
    check_steps(subject, case, type("package", (), {"MasterAdamW": TorchAdamW}))
    check_steps(subject, case, mindspeed_ref)
