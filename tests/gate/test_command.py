"""`mindspeed-verify`, as a user runs it."""

import json
import os
import socket
import subprocess
import sys
from datetime import timedelta

import pytest
import torch.distributed as dist

VERIFY = [sys.executable, "-m", "conformance"]


@pytest.fixture
def elsewhere(request, tmp_path):
    """Keywords that run a command outside the checkout, beside settings that are meant for another project."""
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    environment = {**os.environ, "PYTHONPATH": str(request.config.rootpath), "PYTEST_ADDOPTS": "-k nothing"}
    return {"cwd": tmp_path, "env": environment, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--only", "expert"], "invalid choice: 'expert'"),
        (["--quick", "--deep"], "--quick and --deep"),
        (["--max-ranks", "0"], "--max-ranks"),
        (["--json", "."], "is a folder"),
        (["--impl", "no_such_module"], "No module named 'no_such_module'"),
        (["--impl", "kernels.py"], "a module's name"),
        (["--device", "cpu", "--require-hardware"], "--require-hardware"),
        (["--device", "cpu", "--chip", "a3"], "--chip"),
        (["--case", "1:AA=="], "--contract"),
        (["job", "@missing.sh"], "missing.sh"),
        (["emulate"], "name a command"),
    ],
)
def test_bad_usage_exits_2_and_names_the_cause(elsewhere, tmp_path, arguments, cause):
    (earlier := tmp_path / "earlier.html").write_text("conforms")
    report = [] if arguments == ["emulate"] else ["--html", earlier]
    run = subprocess.run([*VERIFY, *arguments, *report], timeout=120, **elsewhere)
    assert earlier.exists() == (not report)
    assert run.returncode == 2
    assert cause in run.stdout
    assert "Traceback" not in run.stdout


def test_two_launchers_share_one_run(elsewhere, tmp_path):
    # The launchers' own store would listen on every interface, so they meet in this one and share none of theirs.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    meeting = dist.TCPStore(
        "127.0.0.1", port, is_master=True, timeout=timedelta(minutes=5), master_listen_fd=listener.detach()
    )
    elsewhere["env"].update(TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", GLOO_SOCKET_IFNAME="lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{meeting.port}", "--rdzv-conf=is_host=0"]
    gate = ["-m", "conformance", "--impl", "mindspeed_ref", "--only", "param-sync", "--json", "report.json"]
    command = ["timeout", "600", *torchrun, "--local-addr=127.0.0.1", *gate]

    launchers = [subprocess.Popen(command, **elsewhere) for _ in range(2)]
    output = "".join(launcher.communicate()[0] for launcher in launchers)

    assert [launcher.returncode for launcher in launchers] == [0, 0], output
    assert output.count("mindspeed_ref conforms") == 1
    contracts = json.loads((tmp_path / "report.json").read_text())["contracts"]
    assert {contract["verdict"] for contract in contracts if contract["ranks"] == 2} == {"conforms"}
    assert {contract["verdict"] for contract in contracts if contract["ranks"] > 2} == {"not run"}
