"""Recording changes nothing, loses nothing, and waits for nothing."""

import errno
import shutil

import pytest
import torch

import conformance
from conformance import emulator
from conformance.recording import writer
from tests.recording.runs import batch, compare, loss_of, model_of, record, train


def test_training_keeps_its_bits_and_its_random_numbers(tmp_path):
    plain = model_of(dropout=0.1, routed=True)
    train(plain, microbatches=2)
    state = torch.get_rng_state()
    record(tmp_path, recorded := model_of(dropout=0.1, routed=True), microbatches=2)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(map(torch.equal, plain.parameters(), recorded.parameters()))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in recorded.modules())


@pytest.mark.parametrize("name", ["rank-0-of-1.fingerprints", "rank-3-of-4.fingerprints"])
def test_a_folder_that_holds_a_run_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(b"earlier")
    with pytest.raises(FileExistsError, match="holds a recording"):
        conformance.record(model := model_of(), tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]
    assert not model._forward_hooks


def test_a_full_disk_ends_the_recording_and_not_the_run(tmp_path, monkeypatch, caplog):
    def fill_disk(step):
        if step == 3:
            monkeypatch.setattr(writer.Writer, "_append", fail)

    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    whole, model = record(tmp_path / "whole", expected := model_of(), steps=4), model_of()
    with conformance.record(model, tmp_path / "short") as recorder:
        train(model, 4, before_step=fill_disk)
    assert recorder.failed
    assert caplog.text.count("training goes on") == 1
    assert all(map(torch.equal, model.parameters(), expected.parameters()))
    status, report = compare(whole, tmp_path / "short")
    assert (status, report["steps"], report["runs"][1]["finished"]) == (0, [1], False)


def test_a_run_is_readable_while_it_runs_and_after_an_interrupt(tmp_path):
    def interrupted(model):
        train(model)
        loss_of(model, *batch(3))
        shutil.copytree(tmp_path / "interrupted", tmp_path / "killed")
        raise KeyboardInterrupt

    whole = record(tmp_path / "whole", model_of(), steps=3)
    with pytest.raises(KeyboardInterrupt):
        record(tmp_path / "interrupted", model_of(), interrupted)
    for name in ("killed", "interrupted"):
        status, report = compare(whole, tmp_path / name)
        assert (status, report["steps"]) == (0, [1, 2])
        assert "B was cut short after step 2, or is still running." in report["notes"]


def test_a_model_whose_hooks_never_run_is_reported_at_once_and_gets_no_verdict(tmp_path, caplog):
    """Code that was compiled before the recording began calls none of them."""

    def past_the_hooks(model):
        optimizer = torch.optim.SGD(model.parameters())
        sum(weight.square().sum() for weight in model.parameters()).backward()
        optimizer.step()

    unseen = record(tmp_path / "unseen", model_of(), past_the_hooks)
    assert "torch.compile" in caplog.text
    status, report = compare(record(tmp_path / "seen", model_of()), unseen)
    assert status == 2
    assert f"{unseen} holds no module's output" in report["headline"]


def test_a_later_step_takes_under_a_hundredth_of_10_mb(tmp_path):
    sizes, model = [], model_of(dtype=torch.float32, routed=True)
    with conformance.record(model, tmp_path) as recorder:
        train(model, 10, before_step=lambda step: sizes.append(recorder.path.stat().st_size))
    assert sizes[-1] + 92 * (sizes[-1] - sizes[-2]) < 10**7


@pytest.mark.emulator
def test_a_card_is_not_waited_for_and_agrees_with_the_host(subject, tmp_path):
    def syncs(model):
        train(model, 1)
        with emulator.measure() as measured:
            train(model, 3)
        counts.append(measured.host_syncs)

    counts = []
    syncs(model_of().to(subject.device))
    card = record(tmp_path / "card", model_of().to(subject.device), syncs)
    assert counts[0] == counts[1]
    status, report = compare(record(tmp_path / "host", model_of(), syncs), card)
    assert (status, report["steps"], report["runs"][1]["device"]) == (0, [1, 2, 3, 4], "npu (emulated)")
