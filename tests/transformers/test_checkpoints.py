"""Trainer's checkpoints load whole, whoever wrote them. Stock Trainer passes over the experts that it has renamed."""

import pytest
import torch

from conformance.contracts.transformers.models import enabled, model_of, randomize
from conformance.contracts.transformers.test_trainer import a_fresh_accelerate
from conformance.contracts.transformers.training import trainer_of
from mindspeed_npu.transformers import disable, enable


@pytest.fixture(autouse=True)
def _enabled():
    with a_fresh_accelerate(), enabled():
        yield


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "first", "then"),
    [("qwen3_moe", disable, enable), ("mixtral", disable, enable), ("gpt_oss", enable, disable)],
)
def test_checkpoints_cross_between_stock_and_us(subject, tmp_path, family, first, then):
    saved, resumed = (model_of(family, "eager", seed, num_hidden_layers=1) for seed in (0, 1))
    first()
    trainer_of(subject, saved, tmp_path, max_steps=2).train()
    then()
    # The first schedule ended at a learning rate of zero.
    (trainer := trainer_of(subject, resumed, tmp_path, max_steps=3)).train(str(tmp_path / "checkpoint-2"))
    assert {int(entry["step"]) for entry in trainer.optimizer.state.values()} == {3}
    assert_same_weights(resumed, saved)


def test_the_best_model_has_its_own_experts(subject, tmp_path):
    model = model_of("deepseek_v3", "mindspeed", 0, num_hidden_layers=1)
    options = {"eval_steps": 2, "metric_for_best_model": "earliness", "load_best_model_at_end": True}
    earliness = {"compute_metrics": lambda _: {"earliness": -trainer.state.global_step}}
    (trainer := trainer_of(subject, model, tmp_path, earliness, **options)).train()
    assert_same_weights(model, type(model).from_pretrained(tmp_path / "checkpoint-2").to(subject.device))


def test_a_subclass_in_shards_with_ties_and_mixed_dtypes_loads_exactly(subject, tmp_path):
    stock = model_of("qwen3_moe", "mindspeed", 0, num_hidden_layers=1, tie_word_embeddings=True)

    class Headed(type(stock)):
        def __init__(self, config, width):
            super().__init__(config)
            self.head = torch.nn.Linear(width, 1)

    def made(seed):
        model = randomize(Headed(stock.config, 3), seed).bfloat16()
        model.lm_head.float().weight.data /= 3
        return model

    (saved := made(0)).save_pretrained(tmp_path, max_shard_size="8KB")
    trainer_of(subject, loaded := made(1), tmp_path)._load_from_checkpoint(str(tmp_path))
    assert_same_weights(loaded.cpu(), saved)
