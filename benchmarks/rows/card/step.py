"""A whole Megatron step on four layers of Qwen3-30B-A3B with 32 experts, against stock with flash attention."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmarks import gpt
from benchmarks.bench import NO_TARGET, Bench, Target, assert_agrees, once, only
from benchmarks.memory import tensor_memory
from benchmarks.results import PEAK
from conformance.training import Job, Model
from conformance.training.parameter_map import ParameterMap
from conformance.training.routing import Routing

_PLAIN, _ALL = "Without compression", "All features"
_FLASH = {"use_flash_attn": True}
_MODEL = Model(layers=4, hidden=2048, heads=32, ffn=768, experts=32, vocabulary=8192, sequence=4096)
_FULL = replace(_MODEL, config={"num_query_groups": 4, "kv_channels": 128, "moe_router_topk": 8})
_TINY = Model(layers=1, experts=4, config={"num_query_groups": 2, "kv_channels": 16, "moe_router_topk": 3})
# Under the same routing, bf16 roundings in other places move each of these by about 1%.
_FIRST_STEPS_AGREE = 0.1
_ROUNDS = 7


class _LargeJob(Job):
    """Keeps off the host what would take it longer than the step: the whole model's vector, and the attention mask."""

    def _initialize(self) -> None:
        with self.device:
            places = ParameterMap(self.models)
        torch.manual_seed(0)
        whole = torch.randn(places.size, device=self.device) * (0.5 * self.run.model.hidden**-0.5)
        for key, values in places.by_key(whole).items():
            values += key.endswith(("norm.weight", "norm_weight"))
        places.fill(self.weight_parts(), whole)

    def forward(self, chunk: Any, rows: Tensor) -> Any:
        return chunk(rows[:, :-1], None, None, labels=rows[:, 1:].contiguous())


def measure(bench: Bench) -> None:
    gpt.join_world_of_one(bench)
    if bench.device.type != "cpu":
        # What a process allocates only once, such as a library's workspace, would count against the first contender.
        _LargeJob(bench.subject, replace(gpt.run_of(bench, _FLASH), model=_TINY)).train(0)
    works, peaks = {}, {}
    stock: tuple[Routing, dict[str, Tensor]] | None = None
    for name, options in {gpt.STOCK: {}, _PLAIN: gpt.WITHOUT_COMPRESSION, _ALL: gpt.ALL}.items():
        run = gpt.run_of(bench, options | _FLASH)
        with tensor_memory(bench.device) as peak_of:
            job = _LargeJob(bench.subject, replace(run, model=_TINY if bench.tiny else _FULL, microbatch_size=2))
            routing = Routing(stock and stock[0])
            signs = _first_steps(job, routing)
            stock = stock or (routing, signs)
            for what, expected in stock[1].items():
                assert_agrees(f"{name}: {what}", signs[what], expected, _FIRST_STEPS_AGREE)
            works[name] = gpt.stepping(job)
            peaks[name] = peak_of(works[name].run)
    readings = bench.race(works, _ROUNDS)
    for name, time, memory in ((_PLAIN, NO_TARGET, NO_TARGET), (_ALL, Target(1.0), Target(0.7))):
        bench.record(name, only(readings, name, gpt.STOCK), [gpt.STOCK], time, ours=name)
        bench.record(name, only(once(PEAK, peaks), name, gpt.STOCK), [gpt.STOCK], memory, ours=name)
    parameters = sum(param.numel() for param in job.weight_parts())
    bench.note(f"{parameters:,} parameters and {job.run.microbatch_size * job.run.model.sequence:,} tokens.")


def _first_steps(job: Job, routing: Routing) -> dict[str, Tensor]:
    """Two steps on one batch, and the signs by which they can be compared."""
    with routing.following(job):
        losses = job.forward_backward(0)
    _, norm = job.step()
    return {"the loss": losses, "the gradient's norm": torch.tensor(norm), "the fall in loss": losses - job.train(0)}
