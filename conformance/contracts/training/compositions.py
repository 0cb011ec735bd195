"""Layouts, models and flags as choices that can be drawn together, and a few runs that cover every pair of them."""

import random
from dataclasses import replace
from itertools import combinations

from hypothesis import strategies as st

from conformance.training import Layout, Model, Run, versions

LAYOUTS = {
    2: {
        "dp": Layout(),
        "tp": Layout(tp=2),
        "pp": Layout(pp=2, virtual_stages=2),
        "ep": Layout(ep=2),
        "tp+ep": Layout(tp=2, ep=2, expert_tp=1),
        "cp": Layout(cp=2),
    },
    4: {
        "dp": Layout(),
        "tp": Layout(tp=2),
        "pp": Layout(pp=2),
        "ep": Layout(ep=2),
        "tp+ep": Layout(tp=2, ep=2),
        "cp": Layout(cp=2),
    },
}
OFF_ON = (False, True)
MOE = ("alltoall", "allgather")

# The first value of each is the plainest, to which a failure shrinks. Those that rules bind come first.
CHOICES = {
    "mlp": ("dense", *MOE),
    "layout": tuple(LAYOUTS[2]),
    "moe_grouped_gemm": OFF_ON,
    "schedule": (None, "moe_alltoall_overlap_comm", "moe_allgather_overlap_comm", "moe_bmm_mc2"),
    "capacity": (None, "drop", "pad"),
    "moe_tp_extend_ep": OFF_ON,
    "gemm_gradient_accumulation_fusion": OFF_ON,
    "shared_experts": OFF_ON,
    "bias": OFF_ON,
    "use_ascend_mc2": OFF_ON,
    "optimizer": ("distributed", "adam", "sgd"),
    "masters": (None, "reuse_fp32_param", "fused_adamw"),
    "compress_optimizer": OFF_ON,
    "norm": ("RMSNorm", "LayerNorm"),
    "use_fused_rmsnorm": OFF_ON,
    "compress_activation": OFF_ON,
    "split_param_sync": OFF_ON,
    "disable_gloo_group": OFF_ON,
    "moe_permutation_async_comm": OFF_ON,
    "fused_norm_linear": OFF_ON,
    "recompute_activation_function": OFF_ON,
    "recompute_norm": OFF_ON,
    "fp8_format": (None, "hybrid"),
    "full_recompute": OFF_ON,
    "overlap": OFF_ON,
    "gradient_accumulation_fusion": OFF_ON,
    "dropout": (0.0, 0.1),
}

# Where the first choice has one of its values, the second needs one of its own.
RULES = (
    ("layout", ("ep", "tp+ep"), "mlp", MOE),
    # Both depend on which tokens a rank holds, so the same job on whole sequences is no oracle for them.
    ("layout", ("cp",), "dropout", (0.0,)),
    ("layout", ("cp",), "capacity", (None,)),
    ("moe_grouped_gemm", (True,), "mlp", MOE),
    ("moe_grouped_gemm", (True,), "bias", (False,)),
    ("shared_experts", (True,), "mlp", MOE),
    ("shared_experts", (True,), "bias", (False,)),
    ("capacity", ("drop", "pad"), "mlp", ("alltoall",)),
    ("schedule", CHOICES["schedule"][1:], "moe_grouped_gemm", (True,)),
    ("schedule", ("moe_alltoall_overlap_comm",), "mlp", ("alltoall",)),
    ("schedule", ("moe_alltoall_overlap_comm",), "layout", ("ep", "tp+ep")),
    ("schedule", ("moe_allgather_overlap_comm",), "mlp", ("allgather",)),
    ("schedule", ("moe_bmm_mc2",), "capacity", ("pad",)),
    ("schedule", ("moe_bmm_mc2",), "moe_tp_extend_ep", (False,)),
    ("moe_tp_extend_ep", (True,), "moe_grouped_gemm", (True,)),
    ("gemm_gradient_accumulation_fusion", (True,), "moe_grouped_gemm", (True,)),
    ("use_ascend_mc2", (True,), "layout", ("tp", "tp+ep")),
    ("use_fused_rmsnorm", (True,), "norm", ("RMSNorm",)),
    ("masters", ("fused_adamw",), "optimizer", ("distributed", "adam")),
    ("compress_optimizer", (True,), "optimizer", ("distributed", "adam")),
    *(() if versions.HAS_MOE_BIASES else [("bias", (True,), "mlp", ("dense",))]),
)
_NOT_FLAGS = ("shared_experts", "bias", "full_recompute", "overlap", "gradient_accumulation_fusion")


def complete(chosen):
    """A full, legal choice that agrees with `chosen`, or None."""
    for name, values, other, needed in RULES:
        if name in chosen and other in chosen and chosen[name] in values and chosen[other] not in needed:
            return None
    name = next((name for name in CHOICES if name not in chosen), None)
    if name is None:
        return chosen
    return next(filter(None, (complete({**chosen, name: value}) for value in CHOICES[name])), None)


def run_of(chosen, world):
    layout, experts = LAYOUTS[world][chosen["layout"]], 0 if chosen["mlp"] == "dense" else 4
    if experts and chosen["bias"]:
        # Megatron allows biases only in whole experts.
        layout = replace(layout, expert_tp=1)
    options = {name: True for name, value in chosen.items() if value is True and name not in _NOT_FLAGS}
    options |= {chosen[name]: True for name in ("schedule", "masters") if chosen[name]}
    if chosen["compress_activation"]:
        options["compress_activation"] = "0"
    if chosen["fp8_format"]:
        # With headroom: a delayed scale that saturates errs by more than rounding, which is all that stock is given.
        options |= {"fp8_format": chosen["fp8_format"], "fp8_margin": 2}
    config = {"gradient_accumulation_fusion": True} if chosen["gradient_accumulation_fusion"] else {}
    if chosen["capacity"]:
        config |= {"moe_expert_capacity_factor": 1.0, "moe_pad_expert_input_to_capacity": chosen["capacity"] == "pad"}
    if chosen["shared_experts"]:
        config["moe_shared_expert_intermediate_size"] = 32
    if chosen["full_recompute"]:
        config |= {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1}
    model = Model(
        # Where the first layer is recomputed in full, the second is left to the other kinds.
        layers=max(layout.pp * layout.virtual_stages, 1 + chosen["full_recompute"]),
        experts=experts,
        dispatcher=chosen["mlp"] if experts else "alltoall",
        norm=chosen["norm"],
        bias=chosen["bias"],
        dropout=chosen["dropout"],
        config=config,
    )
    return Run(
        layout,
        model,
        options,
        optimizer="sgd" if chosen["optimizer"] == "sgd" else "adam",
        distributed=chosen["optimizer"] == "distributed",
        overlap=chosen["overlap"],
        bucket_size=3000 if chosen["overlap"] else None,
    )


@st.composite
def runs(draw, world):
    chosen = {}
    for name, values in CHOICES.items():
        chosen[name] = draw(st.sampled_from([value for value in values if complete({**chosen, name: value})]))
    return run_of(chosen, world)


def pairs_in(chosen):
    return set(combinations([(name, chosen[name]) for name in CHOICES], 2))


def legal_pairs():
    settings = [(name, value) for name, values in CHOICES.items() for value in values]
    return [pair for pair in combinations(settings, 2) if pair[0][0] != pair[1][0] and complete(dict(pair))]


def covering_choices():
    """Greedy: each new choice takes in as many of the pairs that are still missing as the rules allow."""
    shuffler, missing, cover = random.Random(0), legal_pairs(), []
    while missing:
        shuffler.shuffle(missing)
        chosen = {}
        for pair in missing:
            fits = all(chosen.get(name, value) == value for name, value in pair)
            if fits and not dict(pair).keys() <= chosen.keys() and complete(chosen | dict(pair)):
                chosen |= dict(pair)
        cover.append(complete(chosen))
        covered = pairs_in(cover[-1])
        missing = [pair for pair in missing if pair not in covered]
    return cover
