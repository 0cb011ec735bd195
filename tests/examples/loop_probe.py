"""Runs examples/pretrain_gpt.py several times for one import of Megatron, and notes what happens inside each rank.

Usage: loop_probe.py FOLDER, where FOLDER/runs.json maps a name to a count of ranks and their flags. Rank R of run NAME
leaves NAME-R.log and NAME-R.json there. Megatron's checkpoints start processes that import this module again, so
everything heavy is imported late.
"""

import hashlib
import json
import multiprocessing
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

EXAMPLES = Path(__file__).parents[2] / "examples"


def digest(tensors):
    import torch

    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy())
    return hashed.hexdigest()


def observe(facts):
    """Follows the loop's steps and evaluations, without changing them."""
    import torch
    from megatron.training import get_args, training

    from conformance.meters import Collectives, storage_bytes
    from mindspeed_npu.megatron.compression import activation_stats

    stock_step, stock_evaluate = training.train_step, training.evaluate

    def train_step(forward_step, batches, model, optimizer, *args, **kwargs):
        with Collectives() as traffic:
            result = stock_step(forward_step, batches, model, optimizer, *args, **kwargs)
        weights = [param for chunk in model for param in chunk.parameters()]
        facts["steps"][get_args().curr_iteration + 1] = {
            "losses": {name: float(loss) for name, loss in result[0].items()},
            "weights": digest(weights),
        }
        masters = [param for group in optimizer.param_groups for param in group["params"]]
        stats = activation_stats(model[0])
        facts.update(
            modules=sorted({type(module).__name__ for chunk in model for module in chunk.modules()}),
            gathered_bytes=traffic.gathered_bytes,
            activation_bytes=[stats.raw_bytes, stats.stored_bytes],
            weight_and_master_bytes=storage_bytes([*weights, *masters]),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            backend=torch.distributed.get_backend(),
        )
        return result

    def evaluate(*args, **kwargs):
        result = stock_evaluate(*args, **kwargs)
        facts["evaluations"].append({name: float(loss) for name, loss in result[0].items()})
        return result

    return mock.patch.multiple(training, train_step=train_step, evaluate=evaluate)


def run_rank(stem, place, flags, listener):
    import torch.distributed as dist

    os.environ.update(place)
    log = os.open(f"{stem}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
    os.dup2(log, 1)
    os.dup2(log, 2)
    if place["RANK"] == "0":
        _store = dist.TCPStore(*listener.getsockname(), is_master=True, master_listen_fd=listener.detach())
    sys.argv[1:] = flags
    sys.path.insert(0, str(EXAMPLES))
    import pretrain_gpt

    from mindspeed_npu.backends import kernel_usage

    facts = {"steps": {}, "evaluations": []}
    # The loop leaves through sys.exit at --exit-interval.
    with observe(facts), suppress(SystemExit):
        pretrain_gpt.main()
    facts["kernels"] = sorted({f"{use.kernel} {use.backend}" for use in kernel_usage()})
    Path(f"{stem}.json").write_text(json.dumps(facts))


def run(folder, name, count, flags):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        shared = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": count, "TORCHELASTIC_USE_AGENT_STORE": True}
        ranks = []
        for rank in range(count):
            place = {key: str(value) for key, value in {**shared, "RANK": rank, "LOCAL_RANK": rank}.items()}
            arguments = (folder / f"{name}-{rank}", place, flags, listener)
            ranks.append(multiprocessing.get_context("fork").Process(target=run_rank, args=arguments))
            ranks[-1].start()
    while (alive := [rank for rank in ranks if rank.is_alive()]) and not any(rank.exitcode for rank in ranks):
        alive[0].join(0.1)
    for rank in ranks:
        rank.kill()


if __name__ == "__main__":
    import megatron.core.models.gpt.gpt_layer_specs  # noqa: F401  # not the loop: the adaptor must meet its import

    folder = Path(sys.argv[1])
    for name, (count, flags) in json.loads((folder / "runs.json").read_text()).items():
        run(folder, name, count, flags)
