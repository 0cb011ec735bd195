"""Measures what a small job holds and sends, from live storages or the allocator, and from recorded collectives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from conformance.job.features import ACTIVATIONS, GATHERS, STATE
from conformance.job.ranks.runs import run_of
from conformance.job.spec import Spec
from conformance.meters import Collectives, NewStorages, collect_garbage
from conformance.run.subject import Subject
from conformance.training import Job
from mindspeed_npu.megatron.compression import activation_stats


def measure(subject: Subject, spec: Spec) -> dict[str, int]:
    """This rank's bytes, by quantity. The job has no pipeline."""
    run = run_of(spec, subject.seed)
    # Only the activations depend on the batch.
    brief = replace(run, microbatches=1, microbatch_size=1)
    if subject.device.type != "cpu":
        # An allocator's total also moves with first-use workspaces, and as Megatron drops an earlier job's buffers.
        earlier = Job(subject, brief)
        earlier.train(0)
        earlier.finish_gather()
    with _memory(subject.device) as held:
        job = Job(subject, brief)
        job.forward_backward(0)
        with Collectives() as collectives:
            job.step()
            job.finish_gather()
        # The harness's own map of the parameters is no part of a job.
        del job.parameter_map
        job.run = run
        tokens = job.tokens(1)[0]
        state = held()
        _losses = job.forward(job.chunks[0], tokens)
        # Reading this waits for the encoder.
        _ = activation_stats(job.models[0]).stored_bytes
        activations = held() - state
    gathers = (call.nbytes for call in collectives.calls if "allgather" in call.name and len(call.ranks) > 1)
    return {STATE: state, ACTIVATIONS: activations, GATHERS: sum(gathers)}


@contextmanager
def _memory(device: torch.device) -> Iterator[Callable[[], int]]:
    """Gives a function that tells how much more the device holds than at the start."""
    if device.type == "cpu":
        with NewStorages(device) as storages:
            yield storages.live_bytes
        return

    def allocated() -> int:
        collect_garbage()
        torch.get_device_module(device).synchronize()
        return int(torch.get_device_module(device).memory_allocated())

    before = allocated()
    yield lambda: allocated() - before
