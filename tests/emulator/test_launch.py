"""Unchanged programs under `run_command`, and what is said when the emulator cannot run."""

import importlib.metadata
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist

from conformance import emulator
from conformance.emulator.cann import standins

LLAMA = """
import copy, torch, transformers

torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2,
)
start, text = transformers.LlamaForCausalLM(config), torch.randint(3, 64, (2, 12))
padding = torch.ones_like(text)
padding[0, -3:] = 0


def train(device):
    model, tokens, losses = copy.deepcopy(start).to(device), text.to(device), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for mask in (None, padding.to(device), None):
        loss = model(tokens, attention_mask=mask, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.detach().cpu())
    assert losses[-1] < losses[0]
    generated = model.generate(tokens[:, :4], max_new_tokens=4, do_sample=False)
    return losses, generated.cpu(), model.cpu().state_dict()


torch.testing.assert_close(train("npu"), train("cpu"))
"""

ALL_REDUCE = """
import os
import torch_npu
import torch, torch.distributed as dist

os.environ["TASK_QUEUE_ENABLE"] = "2"
torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl", f"file://{os.getcwd()}/meeting", rank=int(os.environ["RANK"]), world_size=2)
x = torch.ones(1 << 18, device="npu")
dist.all_reduce(x)
x.short() + 1
print(f"<{torch.npu.get_device_name()} {x.device} of {torch.npu.device_count()} {x.frexp()[1][0].item()}>")
dist.destroy_process_group()
"""

HIDDEN_RACE = """
import multiprocessing, torch

def child():
    x = torch.ones(4, device="npu")
    with torch.npu.stream(torch.npu.Stream()):
        try:
            x.sum()
        except RuntimeError:
            pass

process = multiprocessing.get_context("fork").Process(target=child)
process.start()
process.join()
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    """Runs a script, from a folder that cannot see this project, and gives the exit code and both outputs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def run(script, *launcher, chip="a2"):
        Path("train.py").write_text(script)
        return emulator.run_command(
            ["timeout", "300", sys.executable, *launcher, "train.py"], chip
        ), *capfd.readouterr()

    return run


@pytest.mark.emulator
@pytest.mark.depth("default")
def test_a_transformers_llama_trains_and_generates_as_on_the_cpu(run):
    code, _, errors = run(LLAMA)
    assert code == 0, errors
    assert int(re.search(r"kernel launches +([\d,]+)", errors)[1].replace(",", "")) > 500


@pytest.mark.emulator
@pytest.mark.depth("default")
def test_torchrun_starts_emulated_ranks(run, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "4,5,7")
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
    # torchrun's own stores would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    meeting = dist.TCPStore("127.0.0.1", listener.getsockname()[1], is_master=True, master_listen_fd=listener.detach())
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-conf=is_host=0"]
    launcher.append(f"--rdzv-endpoint=127.0.0.1:{meeting.port}")
    code, output, errors = run(ALL_REDUCE, *launcher, "--local-addr=127.0.0.1", chip="a3")
    assert code == 0, errors
    assert sorted(re.findall("<(.*?)>", output)) == [f"Ascend910_9391 npu:{rank} of 3 2" for rank in range(2)]
    assert re.search(r"(?s)npu \(emulated\), chip a3.*device +2\n.*fallbacks +2 \(frexp\).* [3-9]\.\d+ MiB", errors)
    assert re.search(r"(?s)AI CPU:\n +2  add \(int16\) at \S*train.py:11 .*waits:\n.*train.py:12", errors)


@pytest.mark.emulator
@pytest.mark.depth("default")
def test_a_race_in_a_forked_child_fails_the_command_even_if_caught(run):
    code, output, errors = run(HIDDEN_RACE)
    assert (code, output) == (1, "")
    assert "LD_PRELOAD" not in errors
    assert re.search(r"(?s)device +1\n.*races +1\n.*train.py:5 in child.*train.py:8 in child", errors)


@pytest.mark.emulator
def test_the_command_keeps_its_exit_code_and_its_sitecustomize(run, tmp_path, monkeypatch):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "sitecustomize.py").write_text("ANSWER = 42")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "own"))
    assert run("import sys, sitecustomize; sys.exit('torch' in sys.modules or sitecustomize.ANSWER)")[0] == 42
    assert run("import os; os.kill(os.getpid(), 9)")[0] == 137
    with pytest.raises(emulator.EmulatorError, match="no-such-program"):
        emulator.run_command(["no-such-program"], "a2")


@pytest.mark.emulator
@pytest.mark.parametrize("change", ["export PYTHONPATH=own", "export PYTHONPATH=own:$PYTHONPATH", "unset PYTHONPATH"])
def test_a_launch_script_may_set_its_own_pythonpath(tmp_path, monkeypatch, change):
    monkeypatch.chdir(tmp_path)
    Path("own").mkdir()
    Path("own", "sitecustomize.py").write_text("ANSWER = 42")
    check = "import sys; assert any(hasattr(finder, 'stand_in_libraries') for finder in sys.meta_path)"
    check += "; from sitecustomize import ANSWER" * ("own" in change)
    assert emulator.run_command(["sh", "-c", f'{change}; "$0" -c "$1"', sys.executable, check], "a2") == 0


@pytest.mark.emulator
def test_concurrent_first_starts_share_one_build(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with ThreadPoolExecutor(3) as pool:
        (folder,) = set(pool.map(lambda _: standins.built(), range(3)))
    assert list(folder.parent.iterdir()) == [folder]
    assert len(list(folder.glob("*.so"))) == len({*standins.LIBRARIES, standins.HOOK_KEEPER})


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("sabotage", "advice"),
    [
        (lambda patch: patch.setenv("CC", "no-such-compiler"), "install gcc"),
        (lambda patch: patch.setenv("CC", "false"), "libc6-dev"),
        (lambda patch: patch.setenv("XDG_CACHE_HOME", os.devnull), "set XDG_CACHE_HOME"),
        (lambda patch: patch.setattr(importlib.metadata, "version", lambda name: "2.7.1"), "pip install torch==2.13.0"),
    ],
)
def test_what_is_missing_is_said_in_a_sentence(tmp_path, monkeypatch, sabotage, advice):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sabotage(monkeypatch)
    with pytest.raises(emulator.EmulatorError, match=advice) as caught:
        emulator.environment("a2")
    assert "\n" not in str(caught.value)


def test_a_missing_torch_npu_is_named(monkeypatch):
    monkeypatch.setattr(standins, "cann_installed", lambda: False)
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    with pytest.raises(emulator.EmulatorError, match=r"pip install .*torch-npu==2\.13\.0"):
        emulator.environment("a2")


@pytest.mark.parametrize(("variable", "folder"), [("ASCEND_HOME_PATH", ""), ("LD_LIBRARY_PATH", "lib64")])
def test_stand_ins_are_never_offered_beside_cann(tmp_path, monkeypatch, variable, folder):
    (tmp_path / "lib64").mkdir()
    (tmp_path / "lib64" / "libascendcl.so").touch()
    monkeypatch.setenv(variable, str(tmp_path / folder))
    assert emulator.cann_installed()
    with pytest.raises(emulator.EmulatorError, match="CANN is installed"):
        emulator.environment("a2")


@pytest.mark.parametrize("package", ["ascend-toolkit/latest", "nnae/latest", "cann"])
def test_cann_is_found_before_its_set_env_is_sourced(tmp_path, monkeypatch, package):
    (tmp_path / "Ascend" / package / "lib64").mkdir(parents=True)
    (tmp_path / "Ascend" / package / "lib64" / "libascendcl.so").touch()
    monkeypatch.setenv("HOME", str(tmp_path))
    assert emulator.cann_installed()


def test_the_package_imports_no_torch():
    check = "import sys, conformance.emulator; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], cwd=Path(__file__).parents[2], timeout=60).returncode == 0
