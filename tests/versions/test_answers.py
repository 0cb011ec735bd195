"""What `versions` answers for a release that is not the installed one."""

from types import SimpleNamespace

import pytest
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig

from mindspeed_npu.megatron import versions


def test_0_12_reads_groups_and_stages_from_global_state(monkeypatch):
    monkeypatch.setattr(versions, "is_0_12", lambda: True)
    monkeypatch.setattr(parallel_state, "_TENSOR_MODEL_PARALLEL_GROUP", group := object())
    assert (versions.linear_keywords(None), versions.linear_keywords(group), versions.tp_group_of(None)) == (
        {},
        {},
        group,
    )
    with pytest.raises(ValueError, match="global"):
        versions.linear_keywords("another")

    def offset(config):
        return config.num_layers, parallel_state.get_virtual_pipeline_model_parallel_rank()

    monkeypatch.setattr("megatron.core.transformer.transformer_layer.get_transformer_layer_offset", offset)
    config = TransformerConfig(num_layers=5, hidden_size=1, num_attention_heads=1)
    for chunks, stages in ((None, [None]), (2, [0, 1])):
        config.virtual_pipeline_model_parallel_size = chunks
        assert versions.layers_before_chunks(SimpleNamespace(config=config)) == [(5, stage) for stage in stages]


@pytest.mark.parametrize(
    ("release", "is_old"), [("0.12.1", True), ("0.9.0", True), ("0.13.0rc1", False), ("1.0.0", False)]
)
def test_a_release_is_told_by_its_first_two_numbers(monkeypatch, release, is_old):
    monkeypatch.setattr("megatron.core.__version__", f"{release}+commit+dirty")
    monkeypatch.setattr(versions, "installed", versions.installed.__wrapped__)
    assert (versions.installed(), versions.is_0_12.__wrapped__()) == (release, is_old)
