"""A model passes one collection of process groups to all its layers, so no layer may change it."""

import pytest
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from megatron.core.transformer.spec_utils import build_module

from conformance.contract import contract
from conformance.contracts.experts.layers import GROUPED, building
from conformance.training import Layout, Model, Run, transformer_config

RUN = Run(Layout(tp=2), Model(experts=4))


def build_with_own_groups(subject, options):
    with building(subject, RUN.layout, **options):
        groups, spec = get_default_pg_collection(), get_moe_module_spec(False, RUN.model.experts)
        before = dict(vars(groups))
        build_module(spec, config=transformer_config(RUN), pg_collection=groups)
        assert vars(groups) == before


@contract("experts", ranks=2, depth="default")
@pytest.mark.parametrize("options", [GROUPED, {**GROUPED, "moe_tp_extend_ep": True}], ids=["sliced", "whole"])
def test_building_a_layer_leaves_the_callers_groups_alone(ranks, options):
    ranks.run(build_with_own_groups, options)
