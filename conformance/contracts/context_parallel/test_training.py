"""A job that splits its sequences trains as stock Megatron does on whole ones."""

import pytest
import torch

from conformance.compare import Mismatch
from conformance.contract import contract
from conformance.contracts.training.features import ALL, train_against_stock
from conformance.meters import Collectives
from conformance.training import Job, Layout, Model, Run, compare_with_stock, versions

CP = Layout(cp=2)
ULYSSES = {"context_parallel_algo": "ulysses_cp_algo"}
HYBRID = {"context_parallel_algo": "hybrid_cp_algo", "ulysses_degree_in_cp": 2}
PER_TOKEN = {"calculate_per_token_loss": True}
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
# Large enough that a wrong scale shows in the router's gradient.
BALANCED = {"moe_aux_loss_coeff": 1.0, "moe_z_loss_coeff": 0.1}
BIASED = {
    "moe_router_enable_expert_bias": True,
    "moe_router_score_function": "sigmoid",
    "moe_router_load_balancing_type": "seq_aux_loss",
    "moe_aux_loss_coeff": 1.0,
}
LATENT = {
    "multi_latent_attention": True,
    "num_query_groups": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_head_dim": 8,
    "qk_pos_emb_head_dim": 8,
    "v_head_dim": 8,
}
PREDICTING = {"mtp_num_layers": 2, "mtp_loss_scaling_factor": 1.0}


def packed(layers=1, experts=0, **config):
    return Model(layers, experts=experts, packed=True, config={"num_query_groups": 2, **config})


def case(name, run, ranks=2, depth="default"):
    return pytest.param(run, id=name, marks=[pytest.mark.ranks(ranks), pytest.mark.depth(depth)])


@contract("attention", ranks=2)
def test_a_ring_trains_as_whole_sequences_do(ranks):
    ranks.run(compare_with_stock, Run(CP, packed(), microbatches=1), 1)


@contract(("attention", "compression", "master-weights", "experts", "norm-linear", "param-sync"), depth="default")
@pytest.mark.parametrize(
    "run",
    [
        case("ring", Run(Layout(cp=2, ep=2), packed(experts=4, **BALANCED), ALL)),
        case("ulysses-tp", Run(Layout(tp=2, cp=2, ep=2), packed(experts=4, **BIASED), ALL | ULYSSES), ranks=4),
        case("ring-tp", Run(Layout(tp=2, cp=2, ep=2), packed(experts=4, **BIASED), ALL), ranks=4, depth="deep"),
        case("hybrid", Run(Layout(cp=4, ep=2), packed(experts=4, **BALANCED), ALL | HYBRID), ranks=4, depth="deep"),
    ],
)
def test_with_all_five_features(ranks, run):
    ranks.run(train_against_stock, run)


@contract("attention", depth="default")
@pytest.mark.parametrize(
    "run",
    [
        case("per-token", Run(CP, packed(experts=4, **PER_TOKEN, **BALANCED), ULYSSES)),
        case("window", Run(CP, packed(), ULYSSES | {"sliding_window": 3})),
        case("mtp", Run(CP, packed(**PREDICTING))),
        case("mla", Run(CP, packed(**LATENT))),
        case("ulysses-mla", Run(CP, packed(**LATENT), ULYSSES | {"use_fused_rotary_pos_emb": True}), depth="deep"),
        case("pp-recomputed", Run(Layout(pp=2, cp=2), packed(2, **RECOMPUTED), {"compress_activation": "0"}), ranks=4),
        case("ulysses-recomputed", Run(CP, packed(**RECOMPUTED), ULYSSES), depth="deep"),
        case("core-recomputed", Run(CP, packed(recompute_granularity="selective")), depth="deep"),
        case("dp-overlap", Run(CP, Model(layers=1, experts=4, config=BALANCED), overlap=True), ranks=4, depth="deep"),
        case("chunks", Run(Layout(pp=2, virtual_stages=2, cp=2), packed(4), ULYSSES), ranks=4, depth="deep"),
    ],
)
def test_with_megatrons_own_settings(ranks, run):
    ranks.run(compare_with_stock, run, 1 + run.overlap)


@contract("attention", ranks=2, depth="deep")
@pytest.mark.parametrize(
    ("kinds", "weights"), [("global_aux_loss", 1.0), (["aux_loss", "global_aux_loss"], [0.5, 1.0])], ids=["one", "two"]
)
def test_with_a_global_balancing_loss(ranks, kinds, weights):
    versions.require(versions.HAS_GLOBAL_AUX_LOSS, "global_aux_loss")
    model = packed(experts=4, moe_router_load_balancing_type=kinds, moe_aux_loss_coeff=weights)
    ranks.run(compare_with_stock, Run(CP, model), 1)


def exchanges(subject, options, config):
    job = Job(subject, Run(Layout(cp=4), Model(layers=1, config=config), options))
    with Collectives() as meter, torch.no_grad():
        job.forward(job.chunks[0], job.tokens(0)[0])
    names = [call.name for call in meter.calls]
    return names.count("alltoall_base_"), names.count("send")


@contract("attention", ranks=4, depth="default")
def test_each_flag_picks_its_algorithm(ranks):
    """All give the same values, so only the collectives tell them apart: all-to-alls, and sends."""
    for options, config, expected in [
        ({}, {}, (0, 3)),
        ({"context_parallel_algo": "kvallgather_cp_algo"}, {}, (0, 3)),
        (ULYSSES, {"cp_comm_type": "p2p"}, (2, 0)),
        ({}, {"cp_comm_type": "a2a"}, (2, 0)),
        (HYBRID, {}, (2, 1)),
        ({}, {"cp_comm_type": "a2a+p2p", "hierarchical_context_parallel_sizes": [2, 2]}, (2, 1)),
    ]:
        if set(found := ranks.run(exchanges, options, config)) != {expected}:
            raise Mismatch(f"{options | config} gave {found}, but must give {expected}")


def refuse_at_start(subject):
    for flag, options, model in [
        ("ulysses_cp_algo", {"sliding_window": 3}, Model()),
        ("3 heads", ULYSSES, Model(hidden=48, heads=3)),
        ("--ulysses-degree-in-cp", {"context_parallel_algo": "hybrid_cp_algo"}, Model()),
        ("--ulysses-degree-in-cp", {**HYBRID, "ulysses_degree_in_cp": 4}, Model()),
        ("--cp-comm-type", {}, Model(config={"cp_comm_type": ["p2p", "a2a"]})),
    ]:
        with pytest.raises(ValueError, match=flag):
            Job(subject, Run(CP, model, options))


@contract("attention", ranks=2, depth="default")
def test_what_cannot_be_split_is_refused_by_name(ranks):
    ranks.run(refuse_at_start)


def pass_dense_masks(subject):
    job = Job(subject, Run(CP, Model(layers=1)))
    tokens = job.share(job.tokens(0)[0][:, 1:], 1)
    future = torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1).to(subject.device)
    logits = [job.chunks[0](tokens, None, mask) for mask in (None, future, job.share(future, 2))]
    assert all(torch.equal(each, logits[0]) for each in logits)
    # Only the first rank holds this row.
    future[..., -1, 0] = True
    with pytest.raises(ValueError, match="document numbers"):
        job.chunks[0](tokens, None, job.share(future, 2))


@contract("attention", ranks=2, depth="default")
def test_a_dense_mask_must_be_plainly_causal(ranks):
    ranks.run(pass_dense_masks)
