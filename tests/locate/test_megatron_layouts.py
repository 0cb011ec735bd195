"""In each of Megatron's layouts, the ranks' pieces add up to what one rank of stock Megatron has."""

import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from conformance.locate import Phase
from conformance.training import Job, Layout, Model, Run
from tests.locate.pieces import collecting, compared

pytestmark = [pytest.mark.ranks(2), pytest.mark.depth("default")]

DENSE = Model(dtype=torch.float32, bias=True, config={"qk_layernorm": True, "num_query_groups": 2})
# An auxiliary loss depends on how the batch is split.
MOE = Model(
    layers=1,
    experts=4,
    dtype=torch.float32,
    config={"moe_aux_loss_coeff": 0.0, "moe_shared_expert_intermediate_size": 16},
)
LEARNED = replace(DENSE, activation="gelu", gpt={"position_embedding_type": "learned_absolute"}, tied_embeddings=False)
FUSED, GROUPED = {"fused_norm_linear": True}, {"moe_grouped_gemm": True}

RUNS = {
    "tp": Run(Layout(tp=2, sequence_parallel=False), LEARNED),
    "tp sp fused": Run(Layout(tp=2), DENSE, FUSED),
    "pp virtual": Run(Layout(pp=2, virtual_stages=2), replace(DENSE, layers=4)),
    "dp": Run(Layout(), DENSE, distributed=False, microbatches=1),
    "dp overlap": Run(Layout(), DENSE, overlap=True, bucket_size=3000),
    "cp": Run(Layout(cp=2), DENSE),
    "ep": Run(Layout(ep=2), MOE),
    "dp grouped": Run(Layout(), MOE, GROUPED),
    "expert tp": Run(Layout(tp=2), replace(MOE, dispatcher="allgather")),
    "expert tp grouped": Run(Layout(tp=2), MOE, GROUPED),
    "tp extends ep": Run(Layout(tp=2), MOE, {**GROUPED, "moe_tp_extend_ep": True}),
}


def one_batch(subject, run):
    job = Job(subject, run)
    with collecting(job.chunks) as pieces:
        job.forward_backward(0)
    return pieces


def on_one_rank(run, ranks):
    """The same samples, in one microbatch."""
    layout = run.layout
    samples = ranks // (layout.tp * layout.pp * layout.cp) * run.microbatches * run.microbatch_size
    return Run(model=run.model, distributed=False, microbatches=1, microbatch_size=samples)


def test_pieces_add_up_to_one_ranks_tensors(ranks):
    expected = {name: replace(ranks, size=1).run(one_batch, on_one_rank(run, ranks.size)) for name, run in RUNS.items()}
    for name, run in RUNS.items():
        same, different, left_out = compared(ranks.run(one_batch, run), expected[name])
        assert not different, name
        inside = (".local_experts.",) if run.options.get("moe_grouped_gemm") else ()
        normed = ("layernorm", "attention", "qkv", "mlp", "fc1") if run.options.get("fused_norm_linear") else ()
        for point in left_out:
            assert point.kind, (name, point)
            assert point.module.endswith(normed) or any(part in point.module for part in inside), (name, point)
        assert {point.phase for point in same} == set(Phase) - {Phase.UPDATE}, name


def padded(subject, size):
    """Megatron's linears in a user's own model, with a vocabulary of 5 that is padded to `size`."""
    from megatron.core import tensor_parallel

    job = Job(subject, Run(Layout(tp=torch.distributed.get_world_size(), sequence_parallel=False), DENSE))
    keywords = {"config": job.config, "init_method": torch.nn.init.zeros_}
    model = torch.nn.ModuleDict(
        {
            "word_embeddings": tensor_parallel.VocabParallelEmbedding(size, 4, **keywords),
            "up": tensor_parallel.ColumnParallelLinear(4, 8, **keywords),
            "act": torch.nn.Tanh(),
            "down": tensor_parallel.RowParallelLinear(
                8, 4, bias=False, input_is_parallel=True, skip_bias_add=False, **keywords
            ),
        }
    )
    for name, rows, columns, axis in (("word_embeddings", size, 4, 0), ("up", 8, 4, 0), ("down", 4, 8, 1)):
        whole = torch.arange(rows * columns).view(rows, columns).sin()
        model[name].weight.data.copy_(whole.chunk(job.run.layout.tp, axis)[torch.distributed.get_rank()])
    training = SimpleNamespace(_GLOBAL_TOKENIZER=SimpleNamespace(vocab_size=5))
    with mock.patch.dict(sys.modules, {"megatron.training.global_vars": training}), collecting(model) as pieces:
        x = model.word_embeddings(torch.arange(5, device=subject.device).view(1, 5))
        model.down(model.act(model.up(x)[0]))[0].square().sum().backward()
    return pieces


def test_padding_is_left_out_and_linears_are_placed_in_any_model(ranks):
    expected = replace(ranks, size=1).run(padded, 6)
    _, different, left_out = compared(ranks.run(padded, 8), expected)
    assert not different
    assert {point.module for point in left_out} <= {"act"}
