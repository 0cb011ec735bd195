"""`Trainer` after `enable()`: our optimizer in Trainer's groups, compression that changes no bit, and exact resume."""

import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import mindspeed_npu
from conformance import tolerances
from conformance.compare import assert_identical, assert_saving, assert_share
from conformance.contract import contract
from conformance.contracts.transformers.models import enabled, model_of, needing, with_lora
from conformance.contracts.transformers.training import SAVED_AT, results_of, trainer_of
from mindspeed_npu.master_weights.moments import CompressedMoment
from mindspeed_npu.transformers import activation_stats

FEATURES = ("master-weights", "compression")


@contextmanager
def a_fresh_accelerate():
    """It keeps its choices in the process and in the environment."""
    state = needing("accelerate").state
    try:
        with mock.patch.dict(os.environ):
            yield
    finally:
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@contextmanager
def noting_state_dicts():
    """Gives the devices of the state dicts that `MasterAdamW` makes and takes."""
    kind, devices = mindspeed_npu.MasterAdamW, set()
    save, load = kind.state_dict, kind.load_state_dict

    def noted(saved):
        devices.update(entry["master"].device.type for entry in saved["state"].values())
        return saved

    with mock.patch.multiple(
        kind,
        state_dict=lambda self: noted(save(self)),
        load_state_dict=lambda self, state_dict: load(self, noted(state_dict)),
    ):
        yield devices


def trains_as_by_hand_and_resumes(subject, folder, family, lora=False, **options):
    def trained(name, resume=None, by_hand=None):
        model = model_of(family, "mindspeed", subject.seed, num_hidden_layers=1).bfloat16()
        # PEFT keeps its factors in fp32.
        model = with_lora(model, "experts", subject.seed) if lora else model
        with a_fresh_accelerate():
            trainer = trainer_of(subject, model, folder / name, by_hand, **options)
            with noting_state_dicts() as devices:
                trainer.train(resume)
            assert devices <= {"cpu"}, "a card has no room for a plain copy of the state"
            return trainer, results_of(trainer)

    with enabled(optimizer=False, compress_activation=False):
        by_hand = {"optimizer_cls_and_kwargs": (mindspeed_npu.MasterAdamW, {"lr": 0.01})}
        _, expected = trained("by hand", by_hand=by_hand)
    with enabled():
        trainer, whole = trained("whole")
        _, resumed = trained("resumed", str(folder / "whole" / f"checkpoint-{SAVED_AT}"))
    assert whole.keys() == resumed.keys() == expected.keys()
    for name, values in expected.items():
        assert_identical(name, whole[name], values)
        assert_identical(f"{name}, resumed", resumed[name], values)
    assert any(isinstance(entry["exp_avg"], CompressedMoment) for entry in trainer.optimizer.state.values())
    return trainer


@contract(FEATURES)
def test_one_line_equals_the_optimizer_by_hand_and_saves_bytes(subject, tmp_path):
    stats = activation_stats(trains_as_by_hand_and_resumes(subject, tmp_path, "qwen3_moe"))
    assert_saving(
        subject, "compression", "Trainer's activations", baseline=stats.raw_bytes, measured=stats.stored_bytes
    )


@contract(FEATURES, depth="default")
def test_so_it_does_with_lora_autocast_and_checkpointing(subject, tmp_path):
    trains_as_by_hand_and_resumes(subject, tmp_path, "gpt_oss", lora=True, bf16=True, gradient_checkpointing=True)


@contract(FEATURES, depth="default")
def test_in_fp32_it_trains_as_stock_does(subject, tmp_path):
    """torch's AdamW gets the gradients of each of our steps, so that rounding cannot grow."""
    transformers, model = needing("transformers"), model_of("mixtral", "eager", subject.seed, num_hidden_layers=1)
    settings = {"adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-4, "save_strategy": "no"}
    twin = model_of("mixtral", "eager", subject.seed, num_hidden_layers=1)

    class Follow(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            for param, own in zip(model.parameters(), twin.parameters(), strict=True):
                own.grad = param.grad.clone()
            stock.optimizer.step()
            stock.lr_scheduler.step()

    with a_fresh_accelerate():
        stock = trainer_of(subject, twin, tmp_path, **settings)
        stock.create_optimizer_and_scheduler(stock.args.max_steps)
        with enabled():
            (ours := trainer_of(subject, model, tmp_path, {"callbacks": [Follow()]}, **settings)).train()
    assert (type(stock.optimizer), type(ours.optimizer.optimizer)) == (torch.optim.AdamW, mindspeed_npu.MasterAdamW)
    roundings = stock.args.max_steps * tolerances.TRAINING_UPDATE_ROUNDINGS
    for (name, param), own in zip(model.named_parameters(), twin.parameters(), strict=True):
        bound = roundings * tolerances.WORKING_ROUNDOFF * own.abs().max().item()
        assert_share(f"{name}: the largest error", (param - own).abs().max().item(), bound, rule="update")


@contract(FEATURES, depth="default", devices=["npu", "cuda"])
def test_fp16s_scaler_skips_a_step_that_overflows(subject, tmp_path):
    with a_fresh_accelerate(), enabled():
        model = model_of("mixtral", "mindspeed", subject.seed, num_hidden_layers=1)
        trainer = trainer_of(subject, model, tmp_path, fp16=True, max_steps=2, gradient_accumulation_steps=1)
        factors = iter([torch.inf, 1.0])
        model.lm_head.weight.register_hook(lambda grad: grad * next(factors))
        trainer.accelerator.scaler.load_state_dict(trainer.accelerator.scaler.state_dict() | {"scale": 4.0})
        trainer.train()
        results = results_of(trainer)
    assert all(values.isfinite().all() for values in results.values())
    assert results["step 0"] == 1


def takes_over_from_stock(subject, folder, **options):
    """Stock's schedule ended at a learning rate of zero, so one more step leaves the weights as they were loaded."""

    def trained(seed, steps, resume=None):
        model = model_of("qwen3_moe", "mindspeed", seed, num_hidden_layers=1)
        with a_fresh_accelerate():
            trainer = trainer_of(subject, model, folder, max_steps=steps, **options)
            trainer.train(resume)
            return results_of(trainer)

    with enabled(optimizer=False):
        stock = trained(subject.seed, SAVED_AT)
    with enabled():
        ours = trained(subject.seed + 1, SAVED_AT + 1, str(folder / f"checkpoint-{SAVED_AT}"))
    for name, values in stock.items():
        if name.startswith("step "):
            assert ours[name] == SAVED_AT + 1
        elif " " not in name:
            assert_identical(name, ours[name], values)


def on_ranks(subject, folder, options):
    with mock.patch.dict(os.environ):
        rank, size = str(dist.get_rank()), str(dist.get_world_size())
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        trainer = trains_as_by_hand_and_resumes(subject, folder, "gpt_oss", **options)
        if options:
            takes_over_from_stock(subject, folder / "stock", **options)
    assert activation_stats(trainer).stored_bytes < activation_stats(trainer).raw_bytes
    if options:
        assert all(hasattr(param, "placements") for param in trainer.optimizer.state)
    else:
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)


@contract(FEATURES, ranks=2, depth="default")
def test_ddp(ranks, tmp_path):
    needing("transformers"), needing("accelerate")
    ranks.run(on_ranks, tmp_path, {})


# accelerate shards only on a card.
@contract(FEATURES, ranks=2, depth="default", devices=["npu", "cuda"])
@pytest.mark.parametrize("files", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
def test_fsdp2(ranks, tmp_path, files):
    needing("transformers"), needing("accelerate")
    ranks.run(on_ranks, tmp_path, {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": files}})
