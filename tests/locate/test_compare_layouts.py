"""`compare` passes each layout against one rank, and names the step, rank and module of a fault on one rank."""

import json
from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import conformance
from conformance import cli, locate
from conformance.training import Job
from tests.locate import test_megatron_layouts as megatron
from tests.locate import test_torch_layouts as plain

pytestmark = [pytest.mark.ranks(2), pytest.mark.depth("default")]

FAULTS = {
    "scaled": lambda y: y * 1.05,
    "rolled": lambda y: y.roll(1, -1),
    "zeroed": lambda y: y * 0,
    "scaled backward": lambda y: y.detach() + (y - y.detach()) * 1.2,
}
FC1, EXPERTS = "decoder.layers.1.mlp.linear_fc1", "decoder.layers.0.mlp.experts"
SIXTEEN_BITS = replace(megatron.RUNS["tp"], model=replace(megatron.LEARNED, dtype=torch.bfloat16))
MEGATRON = [
    (SIXTEEN_BITS, "scaled", 1, FC1),
    (megatron.RUNS["tp sp fused"], "rolled", 1, "decoder.layers.1.self_attention.linear_proj"),
    (megatron.RUNS["pp virtual"], "scaled backward", 1, "decoder.layers.3.mlp.linear_fc2"),
    (megatron.RUNS["dp overlap"], "rolled", 1, FC1),
    (megatron.RUNS["cp"], "scaled", 0, "decoder.layers.1.self_attention.core_attention"),
    (megatron.RUNS["ep"], "rolled", 1, f"{EXPERTS}.local_experts.3.linear_fc1"),
    (megatron.RUNS["tp extends ep"], "scaled", 1, EXPERTS),
]
PLAIN = [
    ("ddp", "zeroed", 1, "layers.1.up"),
    ("fsdp", "scaled backward", 1, "layers.0.gate"),
    ("ddp repeated", "scaled", 1, "layers.0.down"),
    ("sp", "scaled", 1, "layers.1.up"),
]


def trainer(subject, layout):
    if not isinstance(layout, str):
        job = Job(subject, replace(layout, optimizer_config={"lr": 1e-3}))
        return job.chunks, job.train
    called, model, own = plain.parallel(subject, layout)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

    def train(batch):
        called(plain.tokens(batch)[own].to(subject.device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, train


def recorded(subject, layout, folder, fault=None, rank=None, module=None):
    """One recording ends after two sound steps, and another goes on to a third, which has the fault."""
    model, train = trainer(subject, layout)

    def spoil(module, args, output):
        return (FAULTS[fault](output[0]), *output[1:]) if isinstance(output, tuple) else FAULTS[fault](output)

    with conformance.record(model, folder / "whole"):
        with ExitStack() as stack:
            if fault:
                stack.enter_context(conformance.record(model, folder / "sound"))
            train(0)
            train(1)
        if dist.get_rank() == rank:
            next(named for named in locate.modules(model) if named.name == module).module.register_forward_hook(spoil)
        train(2)


def compare(first, second):
    report = second.with_suffix(".json")
    status = cli.main(["compare", str(first), str(second), "--json", str(report)])
    return status, json.loads(report.read_text())["mismatch"]


@pytest.mark.parametrize("cases", [MEGATRON, PLAIN], ids=["megatron", "torch"])
def test_a_layout_agrees_with_one_rank_until_a_fault(ranks, tmp_path, cases):
    alone = ["" if isinstance(layout, str) else megatron.on_one_rank(layout, ranks.size) for layout, *_ in cases]
    for number, layout in enumerate(alone):
        if alone.index(layout) == number:
            replace(ranks, size=1).run(recorded, layout, tmp_path / f"alone-{number}")
    for number, (layout, fault, rank, module) in enumerate(cases):
        expected, folder = tmp_path / f"alone-{alone.index(alone[number])}" / "whole", tmp_path / str(number)
        ranks.run(recorded, layout, folder, fault, rank, module)
        assert compare(expected, folder / "sound") == (0, None), layout
        status, found = compare(expected, folder / "whole")
        assert status == 1, layout
        assert (found["step"], found["rank"], found["module"]) == (3, rank, module), layout


def test_another_split_of_the_pipeline_is_another_layout(ranks, tmp_path):
    virtual = megatron.RUNS["pp virtual"]
    ranks.run(recorded, replace(virtual, layout=replace(virtual.layout, virtual_stages=1)), tmp_path / "a")
    ranks.run(recorded, virtual, tmp_path / "b", "scaled", 1, FC1)
    _, found = compare(tmp_path / "a" / "whole", tmp_path / "b" / "whole")
    assert (found["step"], found["rank"], found["module"]) == (3, 1, FC1)
