"""`compare` names the cause of a difference, and stays quiet about rounding."""

import pytest
import torch

from tests.recording.runs import batch, compare, found, loss_of, model_of, record, train

FP32 = torch.float32


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return record(tmp_path_factory.mktemp("runs") / "good", model_of(), steps=3)


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return record(tmp_path_factory.mktemp("runs") / "exact", model_of(dtype=FP32), steps=3)


def scaled(tensor):
    return tensor * 1.01


def noisy(tensor):
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
    return (tensor * (1 + 0.01 * noise)).to(tensor.dtype)


def in_backward(change):
    def passing(tensor):
        same = tensor.clone()
        same.register_hook(change)
        return same

    return passing


def faulty(folder, model, name, change, step=1):
    def plant(now):
        if now == step:
            model.get_submodule(name).register_forward_hook(lambda module, inputs, output: change(output))

    return record(folder, model, steps=step, before_step=plant)


def test_the_same_run_twice_is_identical(good, tmp_path):
    status, report = compare(good, record(tmp_path, model_of(), steps=3))
    assert (status, report["identical"], report["mismatch"], report["steps"]) == (0, True, None, [1, 2, 3])


@pytest.mark.parametrize("name", ["1.norm", "2.attention", "2.attention.value", "2.mlp.2"])
def test_an_error_of_one_percent_in_bf16_names_its_module_and_step(good, tmp_path, name):
    cases = [
        (scaled, False, 1),
        (noisy, False, 2),
        (in_backward(scaled), False, 2),
        (scaled, True, 1),
        (scaled, True, 3),
    ]
    for number, (change, eager, step) in enumerate(cases):
        run = faulty(tmp_path / str(number), model_of(eager=eager), name, change, step)
        assert found(good, run) == (step, name, "module"), number


def test_fp32_has_a_tighter_bound(exact, tmp_path):
    run = faulty(tmp_path, model_of(dtype=FP32, eager=True), "2.mlp.0", lambda output: output * 1.0001)
    assert found(exact, run) == (1, "2.mlp.0", "module")


@pytest.mark.parametrize(
    ("change", "module"),
    [
        (lambda output: output.flip(0), "1.attention.out"),
        (lambda output: output.detach(), "1.attention.out"),
        (lambda output: output / 0, "1.attention.out"),
    ],
    ids=["permuted", "detached", "not finite"],
)
def test_faults_that_no_mean_would_show(good, tmp_path, change, module):
    assert found(good, faulty(tmp_path, model_of(eager=True), module, change)) == (1, module, "module")


def test_data_weights_dropout_and_labels_are_told_from_a_module(good, tmp_path):
    def other_labels(model):
        tokens, labels = batch(1)
        loss_of(model, tokens, labels.roll(1)).backward()

    assert found(good, record(tmp_path / "data", model_of(), data=1)) == (1, "", "data")
    assert found(good, record(tmp_path / "weights", model_of(seed=1))) == (1, "0", "initial weights")
    assert found(good, record(tmp_path / "labels", model_of(), other_labels)) == (1, "", "loss")
    masks = [
        record(tmp_path / str(seed), model_of(dropout=0.1), before_step=lambda _, s=seed: torch.manual_seed(s))
        for seed in (1, 2)
    ]
    assert found(*masks) == (1, "1.attention", "dropout")
    # With the same masks, a fault beside the dropout is the module's.
    same_masks = record(tmp_path / "same", model_of(dropout=0.1))
    assert found(same_masks, faulty(tmp_path / "fault", model_of(dropout=0.1), "1.attention", torch.neg))[2] == "module"


@pytest.mark.parametrize("settings", [{"lr": 1.05e-3}, {"weight_decay": 0.1}, {"betas": (0.9, 0.9)}], ids=str)
def test_a_wrong_update_is_the_optimizers(exact, tmp_path, settings):
    assert found(exact, record(tmp_path, model_of(dtype=FP32), steps=3, **settings))[2] == "optimizer"


def test_microbatches_that_are_weighted_otherwise_are_the_losss_fault(tmp_path):
    def weighted(model, weights):
        model.register_forward_hook(lambda module, inputs, output: (output, output.float().logsumexp(-1).mean()))
        for tokens, weight in zip(batch(1)[0].chunk(2), weights, strict=True):
            (weight * model(tokens)[1]).backward()

    runs = [record(tmp_path / str(each), model_of(), weighted, weights=each) for each in ((0.5, 0.5), (0.3, 0.7))]
    assert found(*runs) == (1, "", "loss")


def test_a_frozen_parameter_is_named(good, tmp_path):
    model = model_of(eager=True)
    model[0].requires_grad_(False)
    assert found(good, record(tmp_path, model)) == (1, "0", "module")


def test_gradients_that_are_not_averaged_are_no_modules_fault(exact, tmp_path):
    def summed(model):
        for tokens, labels in zip(*(each.chunk(2) for each in batch(1)), strict=True):
            loss_of(model, tokens, labels).backward()

    assert found(exact, record(tmp_path, model_of(dtype=FP32), summed)) == (1, "", "gradient scale")


@pytest.mark.parametrize("routed", [False, True], ids=["dense", "routed"])
def test_legal_changes_raise_no_alarm(tmp_path, routed):
    def autocast(model, **settings):
        model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
        train(model, **settings)

    first = record(tmp_path / "first", model_of(dtype=FP32, routed=routed), steps=6)
    others = [
        record(tmp_path / "bf16", model_of(eager=True, routed=routed), steps=6),
        record(tmp_path / "autocast", model_of(dtype=FP32, routed=routed), autocast, steps=6),
        record(
            tmp_path / "split", model_of(dtype=FP32, eager=True, routed=routed), steps=6, microbatches=2, fused=True
        ),
    ]
    reports = [compare(first, other)[1] for other in others]
    assert [(report["mismatch"], report["identical"]) for report in reports] == [(None, False)] * 3
    # An expert got another number of tokens.
    assert any("experts" in note for note in reports[0]["notes"]) == routed


def test_runs_that_have_drifted_apart_are_not_said_to_agree(tmp_path):
    runs = [record(tmp_path / str(eager), model_of(eager=eager), steps=8, lr=0.1) for eager in (False, True)]
    status, report = compare(*runs)
    assert (status, report["mismatch"]) == (0, None)
    assert f"From step {report['undecided_from']} on, there is no telling" in report["headline"]


def test_nans_in_both_runs_are_traced_to_the_step_before_they_spread(tmp_path):
    model = model_of()
    model[2].mlp.register_forward_hook(lambda module, inputs, output: output * torch.nan)
    run = record(tmp_path / "run", model)
    assert "from 2.mlp on, in step 1" in compare(run, run)[1]["notes"][0]


def infer(model, before_step):
    for step in (1, 2, 3):
        before_step(step)
        with torch.inference_mode():
            model(batch(step)[0])


def update_by_hand(model, before_step):
    for step in (1, 2, 3):
        before_step(step)
        for tokens, labels in zip(*(each.chunk(2) for each in batch(step)), strict=True):
            loss_of(model, tokens, labels).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
        model.zero_grad()


@pytest.mark.parametrize("loop", [infer, update_by_hand])
def test_steps_are_counted_without_an_optimizer(tmp_path, loop):
    def plant(step):
        if step == 3:
            model[2].norm.register_forward_hook(lambda module, inputs, output: scaled(output))

    first, model = record(tmp_path / "a", model_of(), loop, before_step=lambda step: None), model_of(eager=True)
    assert found(first, record(tmp_path / "b", model, loop, before_step=plant)) == (3, "2.norm", "module")
