"""Stock Megatron runs one batch from MindSpeed's weights, in the job's 16-bit type and in fp32.

Its ranks are the job's tensor- and data-parallel ones. The other axes change no value, and stay out of the reference.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from conformance.job.against.launches import microbatches
from conformance.job.against.ranks.passes import Passes
from conformance.job.against.ranks.places import Places
from conformance.job.against.records import Record, Replayed, Seen
from conformance.job.ranks.runs import run_of
from conformance.job.spec import COUNTED_AS_LAYERS, STAGE_ENDS, Spec
from conformance.ranks import at_world_end
from conformance.run.subject import Subject
from conformance.training import Job, Layout, Run, versions
from conformance.training.comparison import without_features

_jobs: list["_Stock"] = []


class _Stock(Job):
    def __init__(self, subject: Subject, run: Run, job: Spec) -> None:
        super().__init__(subject, run)
        self.places, self.passes = Places(self.models), Passes(self.models, job)
        self.rows = torch.empty(0)

    def tokens(self, batch: int) -> Tensor:
        return self.rows[self.data_rank].contiguous()

    def _initialize(self) -> None:
        """Keeps Megatron's own first weights."""


def prepare(subject: Subject, job: Spec) -> tuple[Record, bool]:
    """Builds the two models that `replay` runs. Also tells whether this Megatron can write sharded checkpoints."""
    if not _jobs:
        at_world_end(_jobs.clear)
    lower = torch.float16 if job.dtype == "float16" else torch.bfloat16
    _jobs[:] = [_Stock(subject, _run(job, dtype), job) for dtype in (lower, torch.float32)]
    places = _jobs[0].places
    return Record({**places.tensors, "fresh": places.weights()}, places.facts), versions.SAVES_SHARDED


def replay(
    subject: Subject,
    weights: Mapping[str, Tensor],
    biases: Mapping[str, Tensor],
    rows: Tensor,
    leaders: Sequence[Seen],
    trains: bool,
) -> list[Replayed]:
    results = []
    for job in _jobs:
        job.places.fill(lambda key, _: weights[key])
        for name, bias in biases.items():
            job.passes.routers[name].expert_bias.data = bias.clone()
        for model in job.chunks:
            model.train(trains)
        job.rows, job.passes.leader = rows, leaders[dist.get_rank()]
        job.forward_backward(0, forward_only=not trains)
        gradients = job.places.flat({param: param.main_grad for param in job.places.parameters})
        results.append(Replayed(job.passes.take(), gradients, job.passes.biases(), job.passes.taps.sequences()))
    return results


def _run(job: Spec, dtype: torch.dtype) -> Run:
    options = replace(job.options.baseline(), num_layer_list=None, pipeline_num_transformer_layers=None)
    placing = ("recompute_", "moe_layer_recompute", "moe_shared_expert_overlap", *STAGE_ENDS, *COUNTED_AS_LAYERS)
    config = {name: value for name, value in job.config.items() if not name.startswith(placing)}
    if versions.DIVIDES_AUX_LOSS_BY_CP and config.get("moe_aux_loss_coeff"):
        config["moe_aux_loss_coeff"] /= job.cp
    run = without_features(run_of(replace(job, options=options, config=config, cp=1), 0))
    return replace(
        run,
        layout=Layout(job.tp, sequence_parallel=job.sequence_parallel),
        model=replace(run.model, dtype=dtype),
        microbatches=microbatches(job),
        distributed=False,
        ddp_config={},
        optimizer_config={"loss_scale": 1.0} if dtype == torch.float16 else {},
    )
