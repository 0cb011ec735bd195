"""How the experts are built, refused, saved and loaded."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.experts.layers import GROUPED, building, moe_layer, own_slices
from conformance.strategies import Fill
from conformance.training import Layout, Model, Run, transformer_config, versions
from conformance.training.groups import parallel_globals
from mindspeed_npu.megatron.versions.moe import size_of

MODEL = Model(hidden=8, ffn=12, experts=4)
EP2, TP2 = Layout(ep=2), Layout(tp=2)
WHOLE = {**GROUPED, "moe_tp_extend_ep": True}
STOCK_KINDS = ("SequentialMLP", "GroupedMLP") if versions.HAS_GROUPED_MLP else ("SequentialMLP",)


def first_weights(subject, layout, model, options):
    torch.manual_seed(0)
    slices = own_slices(moe_layer(subject, layout, model, options))
    return {key: [weight.cpu().clone() for weight in pair] for key, pair in slices.items()}


def assert_same_slices(by_rank, expected_by_rank):
    for slices, expected in zip(by_rank, expected_by_rank, strict=True):
        assert slices.keys() == expected.keys()
        for key, pair in slices.items():
            for name, actual, wanted in zip(("w1", "w2"), pair, expected[key], strict=True):
                assert_identical(f"{name} of (expert, TP rank) {key}", actual, wanted)


@contract("experts", ranks=2)
@pytest.mark.parametrize("on_cpu", [True, False])
def test_experts_start_as_sequential_ones_do(ranks, on_cpu):
    for layout, activation in ((EP2, "gelu"), (TP2, "swiglu")):
        model = replace(MODEL, activation=activation, config={"use_cpu_initialization": on_cpu})
        assert_same_slices(*(ranks.run(first_weights, layout, model, options) for options in (GROUPED, {})))


@contract("experts", ranks=2)
def test_extending_ep_is_expert_tp_1_with_a_wider_ep(ranks):
    model = replace(MODEL, config={"use_cpu_initialization": True})
    wider = Layout(tp=2, ep=2, expert_tp=1)
    assert_same_slices(ranks.run(first_weights, TP2, model, WHOLE), ranks.run(first_weights, wider, model, {}))


def build_and_fail(subject):
    def refuse(weight):
        raise MemoryError

    with building(subject, TP2, **WHOLE):
        spec, config = versions.moe_spec(MODEL.experts), transformer_config(Run(TP2, MODEL))
        before = parallel_globals(), dict(vars(config)), repr(spec)
        versions.build(spec, config=config)
        assert (parallel_globals(), vars(config), repr(spec)) == before
        config.output_layer_init_method = refuse
        with pytest.raises(MemoryError):
            versions.build(spec, config=config)
        assert parallel_globals() == before[0]


@contract("experts", ranks=2)
def test_extending_ep_changes_no_shared_state_even_when_it_fails(ranks):
    ranks.run(build_and_fail)


def refusal(subject, layout, model, options):
    with pytest.raises(ValueError, match="--") as raised:
        moe_layer(subject, layout, model, {**GROUPED, **options})
    return str(raised.value)


@contract("experts", ranks=2)
@pytest.mark.parametrize(
    ("flag", "layout", "changes", "setting"),
    [
        ("moe_grouped_gemm", EP2, {"bias": True}, "--disable-bias-linear"),
        ("moe_grouped_gemm", EP2, {"config": {"activation_func": F.relu}}, "activation_func"),
        ("moe_grouped_gemm", EP2, {"config": {"gated_linear_unit": False}}, "gated_linear_unit"),
        ("moe_grouped_gemm", EP2, {"config": {"activation_func_clamp_value": 7.0}}, "activation_func_clamp_value"),
        ("moe_grouped_gemm", EP2, {"config": {"glu_linear_offset": 1.0}}, "glu_linear_offset"),
        ("moe_tp_extend_ep", TP2, {"experts": 3}, "--num-experts"),
        ("moe_alltoall_overlap_comm", EP2, {"dispatcher": "allgather"}, "--moe-token-dispatcher-type"),
        ("moe_alltoall_overlap_comm", TP2, {}, "--expert-model-parallel-size"),
        ("moe_allgather_overlap_comm", EP2, {}, "--moe-token-dispatcher-type"),
        ("moe_bmm_mc2", EP2, {}, "--moe-pad-expert-input-to-capacity"),
    ],
)
def test_a_model_that_cannot_work_is_refused_on_every_rank(ranks, flag, layout, changes, setting):
    for message in ranks.run(refusal, layout, replace(MODEL, **changes), {flag: True}):
        assert flag in message
        assert setting in message


def refuse_without_grouping(subject):
    marked = {"prof_file": "unused"}
    with pytest.raises(ValueError, match=r"moe_apply_probs_on_input.*moe_router_topk"):
        moe_layer(subject, EP2, replace(MODEL, config={"moe_apply_probs_on_input": True}), marked)


def refuse_interleaved_gates(subject):
    with building(subject, EP2, **GROUPED):
        config = transformer_config(Run(EP2, MODEL))
        # Set afterwards, since not every release has the field.
        config.moe_mlp_glu_interleave_size = 8
        with pytest.raises(ValueError, match=r"moe_grouped_gemm.*moe_mlp_glu_interleave_size"):
            versions.build(versions.moe_spec(MODEL.experts), config=config)


@contract("experts", ranks=2)
def test_interleaved_gates_are_refused(ranks):
    ranks.run(refuse_interleaved_gates)


def refuse_grouped_mlp(subject):
    for options in ({}, {"prof_file": "unused"}):
        with (
            mock.patch.object(versions.grouped_gemm_library(), "grouped_gemm", None),
            pytest.raises(ValueError, match=r"enable\(moe_grouped_gemm=True\)"),
        ):
            moe_layer(subject, EP2, MODEL, options, grouped_spec=True)


@contract("experts", ranks=2)
@pytest.mark.parametrize("refuse", [refuse_without_grouping, refuse_grouped_mlp], ids=["sequential", "GroupedMLP"])
def test_other_experts_that_cannot_work_are_refused_too(ranks, refuse):
    ranks.run(refuse)


@dataclass(frozen=True)
class Holder:
    """A layer of "ours", "whole" (ours under --moe-tp-extend-ep), "SequentialMLP" or "GroupedMLP"."""

    kind: str
    layout: Layout

    def build(self, subject, model):
        options = {"ours": GROUPED, "whole": WHOLE}.get(self.kind, {})
        # Megatron's GroupedMLP needs a CUDA library to compute, but not to save or load.
        library = versions.grouped_gemm_library() if (grouped := self.kind == "GroupedMLP") else None
        with mock.patch.object(library, "assert_grouped_gemm_is_available") if grouped else nullcontext():
            layer = moe_layer(subject, self.layout, model, options, grouped_spec=grouped)
        assert type(layer.experts).__name__ == ("GroupedExperts" if options else self.kind)
        return layer


def known_slices(layer, model):
    """What `own_slices` is to hold: slices of experts that depend on the model alone."""
    halves, size = 2 if model.activation.endswith("glu") else 1, size_of(versions.expert_tp_group(layer.experts))
    w1 = Fill().make([model.experts, model.hidden, halves, size, model.ffn // size], model.dtype)
    w2 = Fill(1).make([model.experts, size, model.ffn // size, model.hidden], model.dtype)
    return {(e, rank): (w1[e, :, :, rank].flatten(1), w2[e, rank]) for e, rank in own_slices(layer)}


def with_known_weights(layer, model):
    for pair, known in zip(own_slices(layer).values(), known_slices(layer, model).values(), strict=True):
        for weight, values in zip(pair, known, strict=True):
            weight.copy_(values)
    return layer


def save_and_load(subject, model, saver, loaders, singleton, folder):
    def sharded(layer):
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        metadata = {"dp_cp_group": group, "singleton_local_shards": singleton}
        return layer.experts.sharded_state_dict("mlp.experts.", ((0, 0, 1),), metadata)

    with versions.saving_in_process():
        dist_checkpointing.save(sharded(with_known_weights(saver.build(subject, model), model)), folder)
    dist.barrier()
    for loader in loaders:
        layer = loader.build(subject, model)
        state = dist_checkpointing.load(sharded(layer), folder, strict="raise_all")
        layer.experts.load_state_dict({key.removeprefix("mlp.experts."): value for key, value in state.items()})
        assert_same_slices([own_slices(layer)], [known_slices(layer, model)])


@contract("experts", ranks=2, depth="default")
@pytest.mark.parametrize(("activation", "singleton"), [("swiglu", False), ("swiglu", True), ("gelu", False)])
@pytest.mark.parametrize("saver", ["ours", "SequentialMLP", "GroupedMLP"])
def test_checkpoints_interchange_and_reshard(ranks, tmp_path, saver, activation, singleton):
    versions.require(versions.HAS_SINGLETON_SHARDS or not singleton, "singleton_local_shards")
    kinds = [*STOCK_KINDS, "whole"] if saver == "ours" else ["ours"]
    loaders = [*(Holder(kind, TP2) for kind in kinds), Holder("ours", Layout()), Holder("ours", EP2)]
    saved = Holder(saver, TP2 if singleton or activation == "gelu" else EP2)
    ranks.run(save_and_load, replace(MODEL, activation=activation), saved, loaders, singleton, str(tmp_path))


@contract("experts", ranks=4, depth="default")
def test_checkpoints_reshard_ep_and_tp_together(ranks, tmp_path):
    loaders = [Holder("SequentialMLP", Layout(tp=4)), Holder("ours", Layout(ep=4)), Holder("whole", TP2)]
    ranks.run(save_and_load, MODEL, Holder("ours", Layout(tp=2, ep=2)), loaders, False, str(tmp_path))


def load_plain_state(subject):
    for kind in STOCK_KINDS:
        state = with_known_weights(Holder(kind, TP2).build(subject, MODEL), MODEL).state_dict()
        layer = Holder("ours", TP2).build(subject, MODEL)
        layer.load_state_dict(state)
        assert_same_slices([own_slices(layer)], [known_slices(layer, MODEL)])
        del state[next(key for key in state if key.endswith(("1.linear_fc2.weight", "weight2")))]
        with pytest.raises(RuntimeError, match=r"Missing key.*weight2"):
            layer.load_state_dict(state)


@contract("experts", ranks=2)
def test_plain_state_dicts_of_both_stock_modules_load(ranks):
    ranks.run(load_plain_state)
