"""When a watch checks, what it tells, and what it survives."""

import errno
import gc
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import conformance
import mindspeed_npu
from conformance.live.case import Case
from mindspeed_npu.observers import is_observed
from tests.watch.workload import FAULTS, Projection, batch, train

wrong_norm = FAULTS["norm is 5% large"][0]


def origins(watching, operator, field):
    return [case.origin[field] for case in map(Case.read, watching.files) if case.operator == operator]


def test_a_step_is_all_its_microbatches_and_each_operator_is_checked_every_n(watch):
    with watch(every=3, record=True, keep=9) as watching:
        train(7, microbatches=2)
    assert watching.steps == 7
    assert origins(watching, "grouped_mlp", "step") == origins(watching, "MasterAdamW", "step") == [1, 4, 7]
    assert (watching.counts["grouped_mlp"].calls, watching.counts["grouped_mlp"].checks) == (14, 3)


class Outer(torch.optim.SGD):
    def step(self, closure=None):
        for _ in range(3):
            self.inner.step()


@pytest.mark.parametrize("style", ["two optimizers", "nested", "closure", "one raises"])
def test_steps_are_counted_however_the_script_steps(watch, style):
    layer = Projection("rms").bfloat16()
    first, second = Outer([layer.gain]), mindspeed_npu.MasterAdamW([layer.weight])
    first.inner = second if style == "nested" else torch.optim.SGD([layer.bias])

    def run():
        layer(batch()).sum().backward()

    with watch() as watching:
        if style == "one raises":
            with pytest.raises(ZeroDivisionError):
                second.step(lambda: 1 / 0)
        for _ in range(4):
            if style == "closure":
                second.step(run)
                continue
            run()
            for optimizer in (first,) if style == "nested" else (first, second):
                optimizer.step()
    assert watching.steps == 4 + (style == "one raises")
    assert watching.counts["norm_linear"].checks == 4


def test_checks_go_on_after_an_optimizer_has_raised_though_no_other_operator_runs(watch):
    param = batch()
    param.grad = torch.ones_like(param)
    optimizer = mindspeed_npu.MasterAdamW([param])
    with watch() as watching:
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        for _ in range(3):
            optimizer.step()
    assert (watching.steps, watching.counts["MasterAdamW"].checks) == (4, 3)


def test_the_scripts_own_optimizer_hooks_see_only_its_own_steps(watch):
    stepped = []
    with register_optimizer_step_post_hook(lambda optimizer, *_: stepped.append(type(optimizer))), watch():
        train(2)
    assert stepped == [mindspeed_npu.MasterAdamW] * 2


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_a_compiled_optimizer_is_counted_and_the_watch_is_not_traced(watch):
    param = torch.ones(4, requires_grad=True)
    param.grad = torch.ones(4)
    with torch.compiler.set_stance("default"), watch() as watching:
        step = torch.compile(torch.optim.SGD([param]).step, backend="eager")
        for _ in range(3):
            step()
    assert watching.steps == 3


def test_naming_a_module_keeps_no_model_alive(watch, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    with watch(record=True) as watching:
        layer = Projection("rms").bfloat16()
        layer(batch()).sum().backward()
        weight = weakref.ref(layer.weight)
        del layer
        assert weight() is None
    assert origins(watching, "norm_linear", "module") == ["Projection"]


def test_bits_are_compared_where_no_thread_can_start(watch):
    """As at exit on Python 3.12, when the last step's replicas are compared."""
    with mock.patch("threading.Thread.start", side_effect=RuntimeError), watch() as watching:
        mindspeed_npu.split_master(torch.ones(9))
    assert watching.counts["split_master"].checks == 1


def test_without_an_optimizer_calls_stand_in_for_steps(watch):
    layer = Projection("rms").bfloat16()
    with watch(every=10) as watching, torch.no_grad():
        for _ in range(30):
            layer(batch())
    assert (watching.steps, watching.counts["norm_linear"].checks) == (0, 3)


def test_successive_checks_visit_every_layer(watch):
    layers = torch.nn.Sequential(*(Projection("rms") for _ in range(3))).bfloat16()
    optimizer = torch.optim.SGD(layers.parameters())
    with watch(every=3, record=True, keep=9) as watching, torch.no_grad():
        for _ in range(10):
            layers(batch())
            optimizer.step()
    assert set(origins(watching, "norm_linear", "module")) == {"Sequential.0", "Sequential.1", "Sequential.2"}


def test_an_operator_that_misses_its_step_is_checked_at_its_next_call(watch):
    layer = Projection("rms").bfloat16()
    optimizer = torch.optim.SGD(layer.parameters())
    with watch(every=4, record=True, keep=9) as watching, torch.no_grad():
        for step in range(1, 10):
            layer(batch()[: 0 if step == 5 else None])
            optimizer.step()
    assert origins(watching, "norm_linear", "step") == [1, 6, 9]


def test_the_table_tells_what_was_never_checked(watch, capsys):
    with watch():
        mindspeed_npu.compress(torch.ones(9))
    head, _, row, idle = capsys.readouterr().err.splitlines()
    assert (
        head == "conformance.watch, rank 0: steps 0, NOTHING WAS CHECKED; NaN AND Inf WERE NOT LOOKED FOR: pass model="
    )
    assert row.split() == ["compress", "1", "0", "0", "NEVER", "CHECKED"]
    assert idle.startswith("  never ran here: compress_activations, split_master")


def test_files_are_bounded_and_none_is_overwritten(watch, caplog):
    for _ in range(2):
        with wrong_norm(), watch(keep=2) as watching:
            train(3)
    assert watching.counts["norm_linear"].mismatches == 3
    assert [path.name.split("-")[:2] for path in watching.files[0].parent.iterdir()] == [
        ["mismatch", "norm_linear"]
    ] * 4
    assert any("as many of these as `keep` allows" in text for text in caplog.messages)


def test_a_clean_run_leaves_no_folder(watch, tmp_path):
    with watch():
        train()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("trouble", ["full disk", "a file in the way"])
def test_training_goes_on_when_nothing_can_be_saved(watch, tmp_path, caplog, trouble):
    def fill_up(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    if trouble == "a file in the way":
        (tmp_path / "cases").touch()
    with mock.patch.object(Path, "write_bytes", fill_up), wrong_norm(), watch() as watching:
        train(2)
    assert (watching.counts["norm_linear"].mismatches, watching.files) == (2, [])
    assert [path.name for path in tmp_path.rglob("*")] == ["cases"]
    assert sum("cases cannot be saved" in text for text in caplog.messages) == 1
    assert sum("MISMATCH in norm_linear at" in text and "not saved" in text for text in caplog.messages) == 2


def test_training_goes_on_when_a_check_fails_and_the_table_says_so(watch, caplog):
    broken = mock.patch("conformance.live.operators.norm_linear.norm_linear_bounds", side_effect=MemoryError)
    with broken, watch() as watching:
        train(2)
    assert "passed over (2): the check itself failed with MemoryError" in str(watching)
    assert sum("the check of norm_linear itself failed" in text for text in caplog.messages) == 1


def test_training_goes_on_when_a_call_cannot_even_be_chosen(watch, caplog):
    with mock.patch("conformance.live.inspector.can_read", side_effect=AttributeError), watch() as watching:
        train()
    assert "NOTHING WAS CHECKED" in str(watching)
    assert sum("a call of grouped_mlp cannot be watched" in text for text in caplog.messages) == 1


def test_bad_arguments_to_an_operator_get_its_own_error(watch):
    with watch():
        with pytest.raises(TypeError, match="tensor must be a Tensor"):
            mindspeed_npu.compress([1.0])
        with pytest.raises(ValueError, match="tensor must be dense"):
            mindspeed_npu.compress(torch.ones(3, device="meta"))


def test_stopping_removes_every_hook_and_a_new_watch_replaces_the_old(watch):
    layer = Projection("rms").bfloat16()
    first, second = watch(), watch()
    pending = layer(batch())
    second.stop()
    pending.sum().backward()
    train()
    assert not is_observed()
    assert (first.counts["norm_linear"].calls, second.counts["norm_linear"].calls, second.steps) == (0, 1, 0)
    assert second.counts["norm_linear gradients"].checks == 0


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("every", 0, ValueError),
        ("every", 1.5, TypeError),
        ("every", True, TypeError),
        ("keep", -1, ValueError),
        ("folder", None, TypeError),
        ("record", "cases", TypeError),
        ("model", "gpt", TypeError),
    ],
)
def test_bad_options_are_refused_and_leave_the_running_watch(watch, name, value, error):
    watch()
    with pytest.raises(error, match=name):
        conformance.watch(**{name: value})
    assert is_observed()


def test_an_observer_sees_arguments_and_results_until_it_is_removed():
    seen, tensor = [], torch.ones(5)

    def observer(call):
        call.after(lambda result: seen.append((call.operator, call.arguments.get("tensor"), result)))

    with mindspeed_npu.observe(observer):
        compressed = mindspeed_npu.compress(tensor)
    mindspeed_npu.decompress(compressed)
    assert seen == [("compress", tensor, compressed)]
    with pytest.raises(TypeError, match="observer"):
        mindspeed_npu.observe(None)


def test_one_bare_line_works_and_loads_no_test_runner(request, tmp_path):
    script = f"""
import sys
sys.path.insert(0, {str(request.config.rootpath)!r})
import conformance
assert "torch" not in sys.modules
conformance.watch(every=100)
import torch, mindspeed_npu
from mindspeed_npu.backends import portable_only
with portable_only():
    mindspeed_npu.norm_linear(torch.randn(4, 8), torch.ones(8), None, torch.randn(2, 8))
assert not {{"pytest", "hypothesis", "megatron"}} & set(sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert "conformance.watch, rank 0: steps 0, checks 1, mismatches 0" in run.stderr
