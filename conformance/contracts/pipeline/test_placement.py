"""However the layers are placed, the model trains to the bits of the plain one, and stores what that stores."""

from dataclasses import replace
from unittest import mock

import pytest
import torch.distributed as dist
from megatron.core.transformer.transformer_layer import TransformerLayer

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.master_weights import checkpoints
from conformance.training import Job, Layout, Model, Run, compare_with_stock

PP2, VIRTUAL = Layout(pp=2), Layout(pp=2, virtual_stages=2)
# As in Megatron's loop.
EMPTYING = {"deallocate_pipeline_outputs": True}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
MTP = {"mtp_num_layers": 1, "mtp_loss_scaling_factor": 0.3}
EXPERTS = {"moe_grouped_gemm": True, "first_k_dense_replace": 1}
SAVING = {"compress_activation": "0", "recompute_norm": True, "reuse_fp32_param": True}


def run_of(layout, layers, options, config=None, overlap=False, **model):
    model = Model(layers=layers, tied_embeddings=False, config=EMPTYING | (config or {}), **model)
    return Run(layout, model, options, overlap=overlap)


def case(name, run, plain, depth="default"):
    return pytest.param(run, plain, id=name, marks=pytest.mark.depth(depth))


def train_beside(subject, run, plain):
    """The first weights follow the keys of a distributed checkpoint, so those must be the same too."""
    ours, theirs = Job(subject, run), Job(subject, plain)
    assert ours.parameter_map.shapes == theirs.parameter_map.shapes
    assert_identical("losses", ours.forward_backward(0), theirs.forward_backward(0))
    assert_identical("gradients", ours.gradients(), theirs.gradients())
    # Each stage's part of the gradient norm is rounded, so the steps are compared only where nothing is clipped.
    for job in (ours, theirs):
        for optimizer in job.optimizer.chained_optimizers:
            optimizer.config.clip_grad = 0.0
        job.step()
    assert_identical("masters", ours.optimizer_state(), theirs.optimizer_state())
    assert_identical("next losses", ours.forward_backward(1), theirs.forward_backward(1))
    return [
        [layer.layer_number for layer in model.decoder.layers if isinstance(layer, TransformerLayer)]
        for model in ours.models
    ]


@contract("models", ranks=2)
@pytest.mark.parametrize(
    ("run", "plain"),
    [
        case("first and last", run_of(PP2, 4, {"noop_layers": "0,3"}), run_of(PP2, 2, {}), "quick"),
        case(
            "whole chunks",
            run_of(VIRTUAL, 4, {"noop_layers": "1,2", **SAVING}, FULL, overlap=True),
            run_of(PP2, 2, SAVING, FULL),
            "quick",
        ),
        case(
            "counted among the dense layers",
            run_of(PP2, 4, {"noop_layers": "0,2", **EXPERTS, "first_k_dense_replace": 2}, experts=4),
            run_of(PP2, 2, EXPERTS, experts=4),
            "quick",
        ),
        case(
            "before multi-token prediction",
            run_of(PP2, 4, {"noop_layers": "1,3", **EXPERTS}, FULL | MTP, experts=4),
            run_of(PP2, 2, EXPERTS, FULL | MTP, experts=4),
        ),
        case(
            "stacked experts",
            run_of(PP2, 4, {"noop_layers": "1,3", "moe_grouped_gemm": True}, FULL, experts=4),
            run_of(PP2, 2, {"moe_grouped_gemm": True}, FULL, experts=4),
        ),
    ],
)
def test_noop_layers_change_nothing(ranks, run, plain):
    ranks.run(train_beside, run, plain)


@contract("models", ranks=2)
def test_stages_have_the_listed_layers(ranks):
    options = {**EXPERTS, **SAVING, "first_k_dense_replace": 2}
    uneven, even = (run_of(PP2, 4, options | sizes, MTP, experts=4) for sizes in ({"num_layer_list": "1,3"}, {}))
    assert ranks.run(train_beside, uneven, even) == [[[1]], [[2, 3, 4]]]


@contract("models", ranks=2)
def test_virtual_chunks_have_the_listed_layers(ranks):
    run = run_of(Layout(pp=2, virtual_stages=3), 4, {"pipeline_num_transformer_layers": "[[0,0,1],[2,0,1]]"})
    assert ranks.run(train_beside, run, run_of(PP2, 4, {})) == [[[], [], [3]], [[1, 2], [], [4]]]


@contract("models", ranks=2, depth="default")
def test_megatrons_own_uneven_stages_train_with_the_features(ranks):
    options = {**SAVING, "recompute_norm_num_layers": 1, "first_k_dense_replace": 2, "noop_layers": "2"}
    run = run_of(PP2, 5, options, {"account_for_loss_in_pipeline_split": True}, experts=4)
    ranks.run(compare_with_stock, run, 1)


def send_while_emptying(subject, run):
    job = Job(subject, run)
    with mock.patch.object(dist, "isend", wraps=dist.isend) as isend:
        losses = job.forward_backward(0)
    assert {call.kwargs["tensor"].dim() for call in isend.call_args_list} == {3}, "a send lost its memory"
    assert_identical("losses", losses, Job(subject, run_of(PP2, 4, {})).forward_backward(0))


@contract("models", ranks=2)
def test_an_overlapped_send_keeps_its_memory(ranks):
    ranks.run(send_while_emptying, run_of(VIRTUAL, 4, {}, {"overlap_p2p_comm": True}))


def resume(subject, run, into, form, folder):
    saved, loaded = Job(subject, run), Job(subject, replace(into, seed=1))
    saved.train(0)
    checkpoints.save(saved, folder, form)
    loaded.activate()
    checkpoints.load(loaded, folder, form)
    loaded.run = into
    assert_identical("masters", loaded.optimizer_state(), saved.optimizer_state())
    assert_identical("losses", loaded.train(1), saved.train(1))
    return sorted({key.split(".")[2] for key in saved.models[0].state_dict() if key.startswith("decoder.layers.")})


@contract("models", ranks=2, depth="default")
def test_a_ranks_file_keeps_the_gaps_as_mindspeeds_does(ranks, tmp_path):
    run = run_of(PP2, 4, {"noop_layers": "0,3"})
    assert ranks.run(resume, run, run, checkpoints.FILES, tmp_path) == [["1"], ["0"]]


@contract("models", ranks=2, depth="default")
def test_a_distributed_checkpoint_loads_under_another_placement(ranks, tmp_path):
    run, into = run_of(PP2, 4, {"noop_layers": "0"}), run_of(PP2, 3, {"num_layer_list": "2,1"})
    ranks.run(resume, run, into, "fully_reshardable", tmp_path)
