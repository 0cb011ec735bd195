"""Megatron's own loop, through the example. Only the wheel of megatron-core 0.19.2 has that loop."""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

from conformance import tolerances
from mindspeed_npu import add_arguments
from mindspeed_npu.megatron.flags.refused import GAPS

ROOT = Path(__file__).parents[2]
SECONDS = 1200

pytestmark = [
    pytest.mark.depth("default"),
    pytest.mark.skipif(not find_spec("megatron.training"), reason="this Megatron has no training loop"),
]

# The real torchrun. It takes over a store that is already open in its process, and this one is on loopback alone.
TORCHRUN = """
import socket, sys, torch.distributed.run
listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
store = torch.distributed.TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
torch.distributed.run.main(["--master-addr", host, "--master-port", str(port), *sys.argv[1:]])
"""
SHORT = ["--train-iters", "4", "--eval-interval", "2", "--eval-iters", "1", "--save-interval", "2"]
DENSE = """--num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32 --bf16
    --mock-data --tokenizer-type NullTokenizer --vocab-size 63 --micro-batch-size 1 --global-batch-size 4 --lr 3e-3"""
LAYOUTS = {
    # No flag of ours, and every default of Megatron's.
    "tp": f"""{DENSE} --tensor-model-parallel-size 2 --sequence-parallel --ckpt-format torch --log-params-norm
        --exit-signal-handler""",
    "pp": f"""{DENSE} --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1
        --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --disable-gloo-group --fused-adamw
        --recompute-norm --recompute-activation-function --use-flash-attn --reset-attention-mask""",
    "sft": f"""{DENSE.replace("--mock-data", "--data-path talks --split 8,1,1")} --stage sft --is-instruction-dataset
        --pipeline-model-parallel-size 2 --no-pad-to-seq-lengths --pad-to-multiple-of 2""",
}


def execute(command, folder, **variables):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    with (folder / "output").open("w") as log:
        streams = {"stdout": log, "stderr": log}
        process = subprocess.Popen(command, cwd=folder, env=environment | variables, start_new_session=True, **streams)
        try:
            status = process.wait(SECONDS)
        finally:
            # Megatron's checkpoints leave a process behind a rank that is killed.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    output = (folder / "output").read_text()
    assert status == 0, output[-6000:]
    return output


def launch_line(folder):
    """What the example's launch script gives to torchrun, from --nproc-per-node on."""
    (folder / "torchrun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (folder / "torchrun").chmod(0o755)
    command = [ROOT / "examples/pretrain_gpt.sh", folder / "example", *SHORT]
    words = execute(command, folder, PATH=f"{folder}{os.pathsep}{os.environ['PATH']}").splitlines()
    return words[words.index("--nproc-per-node") :]


def write_talks(prefix):
    """Of many lengths, some too long. The answer counts on from the prompt."""
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    talks = [torch.arange(length) for length in range(5, 45)]
    labels = [talk.masked_fill(talk < 3, -100) for talk in talks]
    for field, rows in {"input_ids": talks, "labels": labels, "attention_mask": map(torch.ones_like, talks)}.items():
        builder = IndexedDatasetBuilder(f"{prefix}_packed_{field}_document.bin")
        for row in rows:
            builder.add_document(row, [len(row)])
        builder.finalize(f"{prefix}_packed_{field}_document.idx")


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    """By the name of a run, what each of its ranks noted."""
    folder = tmp_path_factory.mktemp("loop")
    line = launch_line(folder)
    write_talks(folder / "talks")
    execute([sys.executable, "-c", TORCHRUN, *line, "--exit-interval", "2"], folder)

    unbroken = line[3 : line.index("--save")] + SHORT
    stock = add_arguments(argparse.ArgumentParser(allow_abbrev=False)).parse_known_args(unbroken)[1]
    runs = {"example": unbroken, "example-resumed": [*unbroken, "--load", "example"], "stock": stock}
    for name, flags in LAYOUTS.items():
        runs[name] = [*flags.split(), *SHORT, "--save", name]
        runs[f"{name}-resumed"] = [*flags.split(), *SHORT, "--load", name, "--ckpt-step", "2"]
    (folder / "runs.json").write_text(json.dumps({name: (2, flags) for name, flags in runs.items()}))
    execute([sys.executable, Path(__file__).with_name("loop_probe.py"), folder], folder)

    def read(name):
        notes = [folder / f"{name}-{rank}.json" for rank in range(2)]
        assert all(map(Path.exists, notes)), "".join(note.with_suffix(".log").read_text()[-3000:] for note in notes)
        return [json.loads(note.read_text()) for note in notes]

    return read


# One test, so that parallel workers do not each repeat the runs.
def test_the_loop_trains_evaluates_saves_and_resumes_with_every_feature(subject, facts):
    for name in ("example", *LAYOUTS):
        assert_resumes_exactly(name, facts(name), facts(f"{name}-resumed"))
    for ours, stock in zip(facts("example"), facts("stock"), strict=True):
        assert_features_ran(subject, ours, stock)
    assert any(kernel.startswith("masters.adamw") for kernel in facts("pp")[0]["kernels"])


def assert_resumes_exactly(name, unbroken_ranks, resumed_ranks):
    for unbroken, resumed in zip(unbroken_ranks, resumed_ranks, strict=True):
        assert resumed["steps"] == {step: unbroken["steps"][step] for step in ("3", "4")}, name
        # One in training, then the validation and the test set.
        assert resumed["evaluations"] == unbroken["evaluations"][1:], name
    last = unbroken_ranks[-1]
    assert last["evaluations"][-2]["lm loss"] < last["steps"]["1"]["losses"]["lm loss"], name


def assert_features_ran(subject, ours, stock):
    backends = dict(kernel.split() for kernel in ours["kernels"])
    fused = {"attention.attend", "attention.rotate", "experts.matmul", "experts.activate", "norm.forward"}
    assert {*fused, "codec.encode", "codec.decode", "masters.merge"} <= set(backends)
    assert not [kernel for kernel in stock["kernels"] if kernel.split()[0] in fused]
    layers = {"GroupedExperts", "LayerNormColumnParallelLinear", "FusedRMSNorm"}
    assert layers <= set(ours["modules"]) - set(stock["modules"])
    raw, stored = ours["activation_bytes"]
    assert 0 < stored < raw
    assert ours["weight_and_master_bytes"] < stock["weight_and_master_bytes"]
    # Beside a few small gathers of the loop's own.
    assert ours["gathered_bytes"] / stock["gathered_bytes"] == pytest.approx(tolerances.SPLIT_SYNC_SHARE, abs=0.01)
    assert (ours["deterministic"], stock["deterministic"]) == (True, False)
    assert ours["backend"] == subject.settings.device.collective_backend


def test_megatron_defines_no_flag_that_we_refuse():
    source = "".join(path.read_text() for path in Path(find_spec("megatron.training").origin).parent.rglob("*.py"))
    assert not [flag for gap in GAPS for flag in gap.flags if f"'{flag}'" in source or f'"{flag}"' in source]
