"""`watch` and `record` see our experts in transformers, and change no bit of their training."""

from contextlib import nullcontext

import pytest
import torch

import conformance
from conformance.contracts.transformers.models import enabled, model_of, tokens_of
from conformance.live.case import Case
from conformance.live.replay import judge_replayed
from mindspeed_npu.experts.linear import PlainMatmuls


def trained(subject, family, observing):
    model = model_of(family, "mindspeed", 0, num_hidden_layers=1).to(subject.device)
    optimizer, tokens = torch.optim.AdamW(model.parameters()), tokens_of(0, 2, 16).to(subject.device)
    with observing(model) as observer:
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return observer, [param.grad for param in model.parameters()]


@pytest.fixture(autouse=True)
def _enabled():
    with enabled():
        yield


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_observers_change_no_bit(subject, tmp_path, family):
    _, plain = trained(subject, family, nullcontext)
    _, recorded = trained(subject, family, lambda model: conformance.record(model, tmp_path / "record"))
    watch, watched = trained(subject, family, lambda model: conformance.watch(1, model=model, folder=tmp_path))
    torch.testing.assert_close((recorded, watched), (plain, plain), rtol=0, atol=0)
    for counts in (watch.counts["grouped_mlp"], watch.counts["grouped_mlp gradients"]):
        assert (counts.checks, counts.mismatches) == (1, 0)


@pytest.mark.parametrize("product", ["forward", "wgrad"])
def test_watch_finds_a_wrong_matmul_around_a_models_own_activation(subject, tmp_path, monkeypatch, product):
    right = getattr(PlainMatmuls, product)
    with monkeypatch.context() as patch:
        patch.setattr(PlainMatmuls, product, lambda *operands: right(*operands) * 1.01)
        watch, _ = trained(subject, "gpt_oss", lambda _: conformance.watch(every=1, folder=tmp_path))
        assert watch.counts["grouped_mlp gradients"].mismatches == 1
        assert judge_replayed(subject, case := Case.read(watch.files[-1])).mismatches
    assert not judge_replayed(subject, case).mismatches
