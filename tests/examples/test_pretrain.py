"""The example, run as a user runs it. Under `--device npu` it inherits the emulator's environment."""

import os
import re
import runpy
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch.distributed as dist

from conformance.run.settings import SAVING_FEATURES

ROOT = Path(__file__).parents[2]
SECONDS = 600

pytestmark = pytest.mark.depth("default")


def launch(count, folder, *arguments):
    """Starts ranks as torchrun does, but with their store on loopback. Returns rank 0's status and output."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        if count > 1:
            listener = socket.create_server(("127.0.0.1", 0))
            host, port = listener.getsockname()
            store = dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach())
            environment |= {"MASTER_ADDR": host, "MASTER_PORT": str(store.port), "WORLD_SIZE": str(count)}
            environment["TORCHELASTIC_USE_AGENT_STORE"] = "True"
        processes = []
        for rank in range(count):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if count > 1 else {}
            log = stack.enter_context((folder / f"rank{rank}.log").open("w"))
            command = [sys.executable, ROOT / "examples/pretrain.py", *arguments]
            process = subprocess.Popen(command, cwd=folder, env=environment | place, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        statuses = [process.wait(SECONDS) for process in processes]
    return max(statuses, key=abs), "".join((folder / f"rank{rank}.log").read_text() for rank in range(count))


@pytest.mark.parametrize(
    ("count", "arguments"),
    [
        (1, ["--data", ROOT / "LICENSE", "--steps", "10"]),
        pytest.param(2, ["--steps", "10"], marks=pytest.mark.ranks(2)),
        pytest.param(4, [], marks=[pytest.mark.ranks(4), pytest.mark.depth("deep")]),
        pytest.param(8, [], marks=[pytest.mark.ranks(8), pytest.mark.depth("deep")]),
    ],
    ids=["alone", "2 ranks", "4 ranks", "8 ranks"],
)
def test_the_loss_falls_and_each_feature_saves(subject, tmp_path, count, arguments):
    if subject.settings.device.is_hardware and count > 1:
        pytest.skip("the example would take cards that it has not leased")
    started = time.monotonic()
    status, output = launch(count, tmp_path, *arguments)
    print(f"{output}took {time.monotonic() - started:.0f} s")
    assert status == 0
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[0] > losses[1] > losses[-1]
    rows = re.findall(r"^(\S+) +(\S+) bytes held +(\S+) bytes gathered$", output, re.MULTILINE)
    saved = {feature: (int(held.replace(",", "")), int(gathered.replace(",", ""))) for feature, held, gathered in rows}
    assert tuple(saved) == SAVING_FEATURES
    assert (saved.pop("param-sync")[1] > 0) == (count > 1)
    assert all(held > 0 for held, _ in saved.values())


def test_a_text_that_is_too_short_is_refused(tmp_path, monkeypatch, capsys):
    (tmp_path / "empty.txt").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["pretrain.py", "--data", "empty.txt"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(ROOT / "examples/pretrain.py"), run_name="__main__")
    assert "--data: empty.txt has 0 bytes" in capsys.readouterr().err


@pytest.mark.emulator
def test_the_unchanged_script_runs_on_the_emulated_npu(tmp_path):
    status, output = launch(1, tmp_path, "--steps", "5")
    assert status == 0, output
    assert "device: npu (emulated)" in output
    first, last = (float(loss) for loss in re.findall(r"loss (\S+)", output))
    assert last < first
    assert all(int(held.replace(",", "")) > 0 for held in re.findall(r"(\S+) bytes held", output)[:4]), output
