"""What observers are told of replicas: which weights must agree, over which ranks, and under which number."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from megatron.core import parallel_state

import mindspeed_npu
from mindspeed_npu.megatron.patches import observed


class Group:
    def __init__(self, size=2):
        self.size = lambda: size


def buffers_over(group):
    return [SimpleNamespace(data_parallel_group=group)]


def reports_of(*chunks):
    calls = []
    with mindspeed_npu.observe(calls.append):
        for chunk in chunks:
            observed._announcing_replicas(lambda chunk: None)(chunk)
    assert {call.operator for call in calls} <= {"replicas"}
    return [call.arguments for call in calls]


def test_each_chunk_and_kind_counts_its_own_steps():
    buffers = buffers_over(group := Group())
    chunks = [SimpleNamespace(buffers=buffers, expert_parallel_buffers=buffers, tp_group=group) for _ in range(2)]
    reports = [(report["series"], report["number"]) for report in reports_of(*chunks, *chunks)]
    names = [f"{kind} of chunk {chunk}" for chunk in range(2) for kind in ("dense", "TP", "expert")]
    assert reports == [(name, step) for step in range(2) for name in names]


def test_the_widest_known_group_of_each_kind_is_reported_unless_it_has_one_rank(monkeypatch):
    dense, expert, tp, wide_dense, wide_expert = (Group() for _ in range(5))
    monkeypatch.setattr(parallel_state, "_TENSOR_MODEL_PARALLEL_GROUP", tp)

    def groups(**fields):
        usual = {"buffers": buffers_over(dense), "expert_parallel_buffers": buffers_over(expert)}
        return {report["kind"]: report["group"] for report in reports_of(SimpleNamespace(**usual | fields))}

    assert groups() == {"dense": dense, "TP": tp, "expert": expert}
    wider = {"dp_cp_group": wide_dense, "expt_dp_group": wide_expert, "tp_group": Group(1)}
    assert groups(**wider) == {"dense": wide_dense, "expert": wide_expert}
    assert groups(buffers=[]) == {"expert": expert}
    monkeypatch.setattr(parallel_state, "_TENSOR_MODEL_PARALLEL_GROUP", None)
    assert groups(expert_parallel_buffers=[]) == {"dense": dense}


@pytest.mark.parametrize(
    ("overlaps", "dispatched", "handle", "is_current"),
    [(False, False, None, True), (True, True, None, True), (True, False, None, False), (True, True, "busy", False)],
)
def test_gathered_weights_are_listed_by_kind_and_over_tp_only_the_unsharded(overlaps, dispatched, handle, is_current):
    marks = {"a.layer_norm_weight": {}, "b.layernorm": {"tensor_model_parallel": True}, "unmarked": {}, "expert": {}}
    marks["router"] = {"sequence_parallel": True}
    params = {name: torch.ones(1) for name in marks}
    for name, param in params.items():
        vars(param).update(marks[name])
    dense_names = [name for name in marks if name != "expert"]

    def bucket_groups(*names):
        gather = {"param_gather_dispatched": dispatched, "param_gather_handle": handle}
        config = SimpleNamespace(overlap_param_gather=overlaps)
        return [SimpleNamespace(params=[params[name] for name in names], ddp_config=config, **gather)]

    chunk = mock.Mock(**dict.fromkeys(("dp_cp_group", "tp_group", "expt_dp_group"), Group()), replica_series={})
    chunk.buffers = chunk.expert_parallel_buffers = buffers_over(None)
    chunk.bucket_groups, chunk.expert_parallel_bucket_groups = bucket_groups(*dense_names), bucket_groups("expert")
    chunk.module.named_parameters.return_value = [(f"module.{name}", param) for name, param in params.items()]
    expected = {"dense": dense_names, "TP": ["a.layer_norm_weight", "router"], "expert": ["expert"]}
    listed = {report["kind"]: list(report["tensors"]()) for report in reports_of(chunk)}
    assert listed == {kind: names * is_current for kind, names in expected.items()}
