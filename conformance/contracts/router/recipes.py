"""The routers of the models that people train, at small sizes."""

from dataclasses import dataclass, field

from conformance.training import Layout, Model, Run

ONE_RANK = Layout()
TYPE, SCALE = "moe_router_load_balancing_type", "moe_router_topk_scaling_factor"
GROUPS = {"moe_router_num_groups": 4, "moe_router_group_topk": 2}
BIASED = {"moe_router_enable_expert_bias": True}
SIGMOID = {TYPE: "none", "moe_router_score_function": "sigmoid", **BIASED}
NORM, SEQ = {"norm_topk_prob": True}, {"seq_aux": True}
LEVELS = {"moe_device_level_aux_loss_coeff": 0.05, "moe_comm_aux_loss_coeff": 0.02}


@dataclass(frozen=True)
class Recipe:
    config: dict
    options: dict = field(default_factory=dict)

    def run(self, layout=ONE_RANK, config=None, layers=1, **model):
        keywords = {"moe_router_topk": 4, **self.config, **(config or {})}
        return Run(layout, Model(layers=layers, experts=16, ffn=8, config=keywords, **model), self.options)


QWEN3 = Recipe({}, NORM)
QWEN3_NEXT = Recipe({"moe_router_pre_softmax": True}, {**NORM, "topk_softmax_in_fp32": True})
V2 = Recipe({TYPE: "group_limited_greedy", SCALE: 16.0, **GROUPS}, SEQ | LEVELS)
V2_LITE = Recipe({TYPE: "pai_megatron_aux_loss", SCALE: 2.0, **GROUPS}, SEQ)
V3 = Recipe({**SIGMOID, **GROUPS, SCALE: 2.5}, SEQ | NORM)
LONGCAT = Recipe({TYPE: "softmax_topk", SCALE: 6.0, **BIASED})
FIXED = Recipe(V3.config, {**V3.options, "fix_router": True})
RECIPES = (
    QWEN3,
    QWEN3_NEXT,
    V2,
    V2_LITE,
    V3,
    LONGCAT,
    FIXED,
    # Hunyuan-Large, GLM-4.5, MiniMax-M2 and DeepSeek-V3.2
    Recipe({TYPE: "softmax_topk", "moe_router_topk": 1}, {"moe_revert_type_after_topk": True}),
    Recipe({**SIGMOID, "moe_router_num_groups": 1, "moe_router_group_topk": 1}, NORM),
    Recipe(BIASED, NORM),
    Recipe({**V3.config, TYPE: "seq_aux_loss"}),
    # Where one flag cancels another, or does not.
    Recipe({SCALE: 2.5}, NORM),
    Recipe({**V2.config, "moe_z_loss_coeff": 0.01}, NORM | LEVELS),
    Recipe(LONGCAT.config, NORM),
)
