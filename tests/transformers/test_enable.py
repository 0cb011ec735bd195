"""What `enable()` changes, what it leaves alone and what it refuses."""

import subprocess
import sys
from functools import partial

import pytest
import torch

import mindspeed_npu
from conformance.contracts.transformers.models import enabled, experts_of, model_of, needing, tokens_of
from conformance.contracts.transformers.test_trainer import a_fresh_accelerate
from conformance.contracts.transformers.training import trainer_of
from mindspeed_npu.transformers import activation_stats, disable, enable


def test_it_is_reached_without_importing_transformers():
    program = "import sys, mindspeed_npu; mindspeed_npu.transformers.enable; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def test_disable_undoes_any_number_of_calls():
    transformers, accelerate = needing("transformers"), needing("accelerate")

    def seams():
        owners = transformers.Trainer, accelerate.optimizer.AcceleratedOptimizer
        registries = transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS, transformers.trainer._OPTIMIZER_HANDLERS
        return [dict(each) for each in (*map(vars, owners), *registries)]

    before = seams()
    with enabled():
        enable(compress_optimizer=False)
        during = seams()
        assert all(now != then for now, then in zip(during, before, strict=True))
        with pytest.raises(ValueError, match="optimizer must be True or False"):
            enable(optimizer="false")
        assert seams() == during
        disable()
        assert seams() == before


def test_each_way_to_ask_for_the_experts(tmp_path):
    (model := model_of("gpt_oss", "eager", 0)).save_pretrained(tmp_path)
    with enabled():
        loaded = type(model).from_pretrained(tmp_path, experts_implementation="mindspeed")
        model.set_experts_implementation("mindspeed")
        for experts in (*experts_of(model), *experts_of(loaded)):
            output = experts(torch.ones(1, 32), torch.tensor([[0, 1]]), torch.ones(1, 2))
            assert output.grad_fn.name() == "_CombineBackward"
        assert model.generate(tokens_of(0, 1, 4), min_new_tokens=2, max_new_tokens=2).shape == (1, 6)
        model.save_pretrained(tmp_path)
    assert "mindspeed" not in (tmp_path / "config.json").read_text()


def parameter(name, make):
    return lambda experts: setattr(experts, name, torch.nn.Parameter(make(getattr(experts, name)), False))


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("mixtral", parameter("down_proj", lambda weight: weight.to(torch.float8_e4m3fn)), "down_proj .* quantized"),
        ("mixtral", parameter("gate_up_proj", lambda weight: weight.to(torch.uint8)), "gate_up_proj .* quantized"),
        ("mixtral", lambda experts: setattr(experts, "has_bias", True), "gate_up_proj_bias"),
        ("mixtral", lambda experts: setattr(experts, "is_concatenated", False), "is_concatenated"),
        ("gpt_oss", parameter("down_proj_bias", lambda bias: bias[:, :1]), "b2 must be"),
    ],
)
def test_what_cannot_run_is_named(family, change, named):
    with enabled():
        change(experts := experts_of(model_of(family, "mindspeed", 0))[0])
        with pytest.raises(ValueError, match=f"{type(experts).__name__}: {named}"):
            experts(torch.ones(1, 32), torch.tensor([[0, 1]]), torch.ones(1, 2))


@pytest.fixture
def build(subject, tmp_path):
    with a_fresh_accelerate(), enabled():
        yield partial(trainer_of, subject, model_of("mixtral", "eager", 0, num_hidden_layers=1), tmp_path)


def compresses(trainer):
    with trainer.compute_loss_context_manager():
        return activation_stats(trainer) is not None


def test_a_chosen_optimizer_stays(build, caplog):
    assert type(build(optim="sgd").create_optimizer()) is torch.optim.SGD
    assert type(build({"optimizer_cls_and_kwargs": (torch.optim.AdamW, {})}).create_optimizer()) is torch.optim.AdamW
    default = build().args.optim.value
    other = "adamw_torch" if default == "adamw_torch_fused" else "adamw_torch_fused"
    assert type(build(optim=other).create_optimizer()) is torch.optim.AdamW
    assert f"asked for, {other}" in caplog.text
    assert type(build().create_optimizer()) is mindspeed_npu.MasterAdamW


def test_deepspeed_is_left_alone(build, caplog):
    trainer = build()
    accelerate = needing("accelerate")
    accelerate.PartialState().distributed_type = accelerate.DistributedType.DEEPSPEED
    assert type(trainer.create_optimizer()) is torch.optim.AdamW
    assert not compresses(trainer)
    assert caplog.text.count("alone under DEEPSPEED") == 2


def test_offloading_and_evaluation_are_left_alone(build):
    trainer = build()
    for context in (torch.autograd.graph.save_on_cpu, torch.no_grad):
        with context():
            assert not compresses(trainer)
    assert compresses(trainer)
