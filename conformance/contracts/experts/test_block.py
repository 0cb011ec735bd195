"""`moe_block`: its values, its ways of use, what it refuses and what it saves."""

from dataclasses import dataclass, field, replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import mindspeed_ref
from conformance import emulator
from conformance.bounds.moe_block import moe_block_bounds
from conformance.compare import assert_identical, assert_saving, assert_statistics, assert_within
from conformance.contract import contract
from conformance.contracts.experts import cases
from conformance.differentiate import differentiate, differentiate_exactly, poisoned_memory
from conformance.meters import NewStorages
from conformance.strategies import FLOAT_DTYPES, Fill, fills, float_dtypes, lay_out, seeds, sizes
from conformance.tolerances import STATISTICAL_ROWS
from conformance.uses.calls import Call
from conformance.uses.playing import play
from conformance.uses.sessions import search_sessions

FORMS = (torch.int64, torch.bool, torch.int32)
FLOATS = (*cases.INPUTS, "upstream")


@dataclass(frozen=True)
class Block:
    """A share `free` of the slots has no expert. With `repeats`, indices may name an expert twice for a token."""

    tokens: int = 9
    experts: int = 5
    top_k: int = 3
    hidden: int = 16
    inner: int = 8
    form: torch.dtype = torch.int64
    free: float = 0.0
    repeats: bool = False
    dtype: torch.dtype = torch.bfloat16
    probs_dtype: torch.dtype = torch.float32
    activation: str = "swiglu"
    recompute: bool = False
    frozen: tuple[str, ...] = ()
    routing_layout: str = "contiguous"
    seed: int = 0
    fills: dict[str, Fill] = field(default_factory=dict)

    @property
    def slots(self):
        return min(self.top_k, self.experts)

    def routing(self):
        generator = torch.Generator().manual_seed(self.seed)
        scores = torch.rand(self.tokens, self.experts, generator=generator)
        indices = scores.topk(self.slots).indices // (1 + (self.repeats and self.form != torch.bool))
        is_free = torch.rand(indices.shape, generator=generator) < self.free
        if self.form == torch.bool:
            return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, indices, ~is_free)
        nobody = torch.tensor([self.experts, -1, torch.iinfo(self.form).max, torch.iinfo(self.form).min])
        return torch.where(is_free, nobody[indices % 4], indices).to(self.form)

    def tensors(self):
        """The inputs, and an upstream gradient. A probability without an expert is NaN."""
        routing, shape = self.routing(), (self.hidden, self.inner, self.dtype, self.activation)
        mlp = cases.Call(cases.Routing(self.experts, 0, ((0, self.tokens),)), *shape, fills=self.fills)
        probs = self.fills.get("probs", Fill()).make(routing.shape, self.probs_dtype, salt=3, gain=0.5)
        if self.free and probs.is_contiguous():
            probs.masked_fill_(~routing if self.form == torch.bool else routing == self.experts, torch.nan)
        return {**mlp.inputs(), "routing": lay_out(routing, self.routing_layout), "probs": probs}, mlp.upstream()

    def bind(self, package):
        top_k = self.slots if self.form == torch.bool else None
        return partial(package.moe_block, top_k=top_k, activation=self.activation, recompute=self.recompute)

    def run(self, subject):
        with poisoned_memory():
            return differentiate(self.bind(subject.impl), *self.tensors(), subject.device, frozen=self.frozen)


BLOCKS = st.builds(
    Block,
    tokens=sizes(34),
    experts=sizes(9, 1),
    top_k=st.sampled_from([2, 1, 3, 8, 0]),
    hidden=sizes(34, 1),
    inner=sizes(18, 1),
    form=st.sampled_from(FORMS),
    free=st.sampled_from([0.0, 0.3, 1.0]),
    repeats=st.booleans(),
    dtype=float_dtypes(),
    probs_dtype=float_dtypes(),
    activation=st.sampled_from(cases.ACTIVATIONS),
    recompute=st.booleans(),
    frozen=st.lists(st.sampled_from(cases.INPUTS), unique=True, max_size=3).map(tuple),
    routing_layout=st.sampled_from(["contiguous", "transposed", "padded_rows"]),
    seed=seeds(),
    fills=st.dictionaries(st.sampled_from(FLOATS), fills()),
)
EDGES = [
    *(Block(form=form, free=free) for form in FORMS[:2] for free in (0.0, 0.3)),
    *(Block(tokens=0, form=form) for form in FORMS[:2]),
    Block(3, hidden=4099, inner=2, free=0.3),
    # More experts than a byte or a bf16 can number.
    Block(6, 300, 4, 2, 1, torch.bool),
    # NaN reaches a token's own experts only, and a slot without an expert passes none on.
    *(Block(free=0.6, fills={name: Fill(specials=("nan",) * 2)}) for name in ("tokens", "upstream")),
    Block(experts=2, free=0.4, frozen=("w1", "w2"), fills={"w1": Fill(specials=("nan",) * 6)}),
]


@contract("experts", "moe_block", portable=True, cases=BLOCKS, always=EDGES, examples=24)
def test_results_are_within_their_bounds(subject, case):
    (inputs, upstream), results = case.tensors(), case.run(subject)
    bounds = moe_block_bounds(inputs, case.activation, upstream)
    for name, exact in differentiate_exactly(case.bind(mindspeed_ref), inputs, upstream, frozen=case.frozen).items():
        assert_within(name, results[name], exact, bounds[name], case.probs_dtype if "probs" in name else case.dtype)


@contract("experts", "moe_block", portable=True, depth="default")
def test_many_tokens_are_as_accurate_as_the_formula(subject):
    case = Block(STATISTICAL_ROWS, 3, 2, 24, 16, probs_dtype=torch.bfloat16, seed=subject.seed % 2**16)
    results, formula = case.run(subject), case.bind(mindspeed_ref)
    plain = differentiate(formula, *case.tensors())
    for name, exact in differentiate_exactly(formula, *case.tensors()).items():
        assert_statistics(name, results[name], exact, plain[name])


@contract("experts", "moe_block", portable=True)
def test_sums_keep_their_order(subject):
    case = Block(11, 9, 8, 35, 5, dtype=torch.float32)
    first, again = case.run(subject), replace(case, recompute=True).run(subject)
    for name, expected in first.items():
        assert_identical(f"{name} in another run", again[name], expected)


@contract("experts", "moe_block", ours=True, portable=True)
def test_a_tokens_rows_are_summed_in_fp32(subject):
    """One expert gives 256, and eight give 1 each, which a bf16 sum would lose one by one."""
    w2 = torch.tensor([256.0, *[1.0] * 8], dtype=torch.bfloat16).view(9, 1, 1)
    operands = w2[1], torch.ones_like(w2), w2, torch.arange(9)[None], torch.ones(1, 9)
    output = subject.impl.moe_block(*map(subject.place, operands), activation="squared_relu")
    assert_identical("output", output.cpu(), w2.new_full((1, 1), 264))


OPTIONS = {
    "tokens": [6, 6, 9, 0],
    "experts": [3, 4],
    "top_k": [2, 1],
    "form": FORMS,
    "free": [0.0, 0.3],
    "dtype": [*FLOAT_DTYPES, torch.float32],
    "probs_dtype": [torch.float32, torch.bfloat16],
    "activation": cases.ACTIVATIONS,
    "recompute": [False, True],
    "layout": ["contiguous"] * 4 + ["transposed", "padded_rows", "offset"],
    "weight_layout": ["contiguous"] * 2 + ["column_major"],
}


def call_of(subject, seed, layout, weight_layout, **options):
    chosen = {name: Fill(seed, layout=weight_layout if name[0] == "w" else layout) for name in cases.INPUTS}
    case = Block(hidden=8, seed=seed, fills={**chosen, "upstream": Fill(seed)}, **options)
    inputs, upstream = case.tensors()
    inputs["probs"].nan_to_num_()
    return Call(
        case.bind(subject.impl),
        inputs,
        upstream,
        lambda inputs, upstream: moe_block_bounds(inputs, case.activation, upstream),
        weights=("w1", "w2"),
        constants=("routing",),
        narrowed=("tokens", "w1", "w2"),
        plain=partial(case.bind(subject.impl), recompute=not case.recompute),
    )


@contract("experts", "moe_block")
def test_any_use_gives_what_a_plain_call_gives(subject):
    search_sessions(subject, partial(play, subject, call_of, OPTIONS), OPTIONS, (*cases.INPUTS, "routing"), examples=45)


@contract("experts", "moe_block", devices=["cpu"])
def test_a_bad_argument_is_named(subject):
    indexed, mapped = Block().tensors()[0], {**Block(form=torch.bool).tensors()[0], "top_k": 3}
    for given, name, bad in (
        *((indexed, "routing", bad) for bad in (indexed["routing"][1:], indexed["probs"], indexed["routing"][:, 0])),
        *((indexed, "probs", bad) for bad in (mapped["probs"], indexed["routing"])),
        *((mapped, "top_k", bad) for bad in (None, 2, 6, 3.0)),
        (mapped, "routing", mapped["routing"][:, 1:]),
        (indexed, "top_k", 2),
        (indexed, "w2", indexed["w2"][1:]),
    ):
        with pytest.raises(ValueError, match=name):
            subject.impl.moe_block(**{**given, name: bad})


def with_eager_glue(tokens, w1, w2, routing, probs):
    """The leanest that torch's operators allow: the probabilities weigh the narrow activation, not the output."""
    experts, order = routing.flatten().sort()
    sources, ends = order // routing.shape[1], experts.bincount(minlength=len(w1)).cumsum(0).int()
    gate, up = F.grouped_mm(tokens[sources], w1, offs=ends).chunk(2, dim=1)
    rows = F.grouped_mm(F.silu(gate) * up * probs.flatten()[order, None], w2, offs=ends)
    return rows[order.argsort()].unflatten(0, routing.shape).sum(1)


def leaves_of(subject, case):
    inputs, upstream = case.tensors()
    placed = {name: subject.place(each).requires_grad_(each.is_floating_point()) for name, each in inputs.items()}
    return placed, subject.place(upstream)


@contract("experts", "moe_block", devices=["cpu", "cuda"])
@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="its peer needs torch 2.10")
def test_backward_keeps_at_most_half_of_what_grouped_mm_does(subject):
    """At Qwen3-30B-A3B's proportions. The tokens count as kept by the block, and not by its peer."""
    inputs, _ = leaves_of(subject, Block(32, 16, 8, 2048 // 8, 768 // 8, probs_dtype=torch.bfloat16))
    kept = []
    for block in (with_eager_glue, subject.impl.moe_block):
        with NewStorages(subject.device) as storages:
            output = block(**inputs)
        kept.append(storages.live_bytes() - output.nbytes)
    measured = kept[1] + inputs["tokens"].nbytes
    assert_saving(subject, "experts", "the block's activations", baseline=kept[0], measured=measured, at_most=0.5)


@contract("experts", devices=["emulated"])
@pytest.mark.parametrize("form", FORMS[:2], ids=str)
def test_the_host_never_waits_and_nothing_runs_on_the_ai_cpu(subject, form):
    case = Block(form=form, free=0.3)
    inputs, upstream = leaves_of(subject, case)
    with emulator.measure() as measured:
        case.bind(subject.impl)(**inputs).backward(upstream)
    assert (measured.host_syncs, measured.cpu_fallbacks, dict(measured.ai_cpu)) == (0, 0, {})
