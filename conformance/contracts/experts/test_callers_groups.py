"""A model passes one collection of process groups to all its layers, so no layer may change it."""

import pytest

from conformance.contract import contract
from conformance.contracts.experts.layers import GROUPED, building
from conformance.training import Layout, Model, Run, transformer_config, versions
from mindspeed_npu.megatron.versions.moe import default_groups

RUN = Run(Layout(tp=2), Model(experts=4))


def build_with_own_groups(subject, options):
    with building(subject, RUN.layout, **options):
        groups, spec = default_groups(), versions.moe_spec(RUN.model.experts)
        before = dict(vars(groups))
        versions.build(spec, config=transformer_config(RUN), pg_collection=groups)
        assert vars(groups) == before


@contract("experts", ranks=2, depth="default")
@pytest.mark.parametrize("options", [GROUPED, {**GROUPED, "moe_tp_extend_ep": True}], ids=["sliced", "whole"])
def test_building_a_layer_leaves_the_callers_groups_alone(ranks, options):
    versions.require(versions.HAS_GROUP_COLLECTIONS, "collections of process groups")
    ranks.run(build_with_own_groups, options)
