"""The five features train as stock Megatron does under the other flags that a MindSpeed script passes."""

from conformance.contract import contract
from conformance.contracts.training.features import ALL, OPTIONS, train_against_stock
from conformance.training import Layout, Model, Run
from mindspeed_npu.backends import kernel_usage

USUAL = dict.fromkeys(("use_flash_attn", "use_fused_swiglu", "use_fused_rotary_pos_emb", "use_fused_rmsnorm"), True)


def train_with_fused_attention(subject, run):
    before = kernel_usage()
    train_against_stock(subject, run)
    assert {"attention.attend", "attention.rotate"} <= {use.kernel for use in kernel_usage() - before}


@contract(tuple(OPTIONS), ranks=2, depth="default")
def test_all_together_under_flash_attention_and_the_small_fusions(ranks):
    model = Model(experts=4, config={"num_query_groups": 2, "moe_layer_freq": 2})
    ranks.run(train_with_fused_attention, Run(Layout(tp=2), model, ALL | USUAL))
