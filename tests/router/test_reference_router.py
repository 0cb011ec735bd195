"""Pins the router's formulas to transformers' routers, and to cases worked by hand."""

import pytest
import torch

from mindspeed_ref import router

SIZES = {"hidden_size": 16, "num_attention_heads": 2, "num_experts_per_tok": 4}
GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}


def route(module):
    """The logits that `module` computes, and its weights with zeros between."""
    generator = torch.Generator().manual_seed(0)
    module.weight.data = 0.3 * torch.randn(16, 16, generator=generator)
    with torch.no_grad():
        logits, weights, places = module(torch.randn(64, 16, generator=generator))
    return logits, torch.zeros_like(logits).scatter(1, places, weights)


@pytest.mark.parametrize("normalize", [False, True])
def test_equals_qwen3s_router_and_loss(normalize):
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen3

    logits, expected = route(
        qwen3.Qwen3MoeTopKRouter(qwen3.Qwen3MoeConfig(**SIZES, num_experts=16, norm_topk_prob=normalize))
    )
    scores = router.scores_of(logits, "softmax")
    chosen = router.choose(scores, 4)
    torch.testing.assert_close(router.weigh(scores, chosen, normalize=normalize), expected)
    # transformers does not divide by the experts of a token.
    torch.testing.assert_close(4 * router.expert_loss(scores, chosen), qwen3.load_balancing_loss_func((logits,), 16, 4))


def test_equals_deepseek_v2s_router():
    from transformers.models.deepseek_v2 import modeling_deepseek_v2 as v2

    config = v2.DeepseekV2Config(**SIZES, **GROUPS, topk_method="group_limited_greedy")
    logits, expected = route(v2.DeepseekV2TopkRouter(config))
    scores = router.scores_of(logits, "softmax")
    chosen = router.choose(scores, 4, groups=4, kept_groups=2)
    torch.testing.assert_close(router.weigh(scores, chosen, normalize=False, scale=2.5), expected)


def test_equals_deepseek_v3s_router():
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3

    module = v3.DeepseekV3TopkRouter(v3.DeepseekV3Config(**SIZES, **GROUPS, norm_topk_prob=True))
    bias = module.e_score_correction_bias = torch.linspace(-0.2, 0.2, 16)
    logits, expected = route(module)
    scores = router.scores_of(logits, "sigmoid")
    chosen = router.choose(scores + bias, 4, groups=4, kept_groups=2, per_group=2)
    torch.testing.assert_close(router.weigh(scores, chosen, normalize=True, scale=2.5), expected)


def test_the_losses_of_two_tokens():
    scores = torch.tensor([[0.4, 0.3, 0.2, 0.1], [0.4, 0.1, 0.3, 0.2]])
    chosen = router.choose(scores, 2)
    # The mean scores are 0.4, 0.2, 0.25 and 0.15, the counts 2, 1, 1 and 0. Both reach group 1, and one group 2.
    assert router.expert_loss(scores, chosen).item() == pytest.approx(2 * 0.4 + 0.2 + 0.25)
    assert router.device_loss(scores, chosen, 2).item() == pytest.approx(1.5 * 0.6 + 0.5 * 0.4)
    assert router.communication_loss(scores, chosen, 2, 2).item() == pytest.approx(1 * 0.6 + 0.5 * 0.4)
    assert router.deal(2, 3, 2).tolist() == [[True, True, False], [True, False, True]]
    assert router.z_loss(scores.log() + 3).item() == pytest.approx(9)
    assert router.updated_bias(torch.ones(4), chosen.sum(0), 0.5).tolist() == [0.5, 1, 1, 1.5]
