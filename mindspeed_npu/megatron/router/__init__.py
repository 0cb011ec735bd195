"""MindSpeed-LLM's routers, its gate on shared experts, and its dense first layers, on Megatron's own modules."""

import logging
from collections.abc import Iterator
from functools import cache

from megatron.core.transformer.moe.router import TopKRouter

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.flags import refuse
from mindspeed_npu.megatron.flags.idle import announce
from mindspeed_npu.megatron.flags.router import RouterFlags, balancing_type, unread
from mindspeed_npu.megatron.patching import Patch, wrap
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Config
from mindspeed_npu.megatron.router import layers, logs
from mindspeed_npu.megatron.router.routing import Router, differs_from_stock
from mindspeed_npu.megatron.versions import router as by_release

_ROUTER = "megatron.core.transformer.moe.router:TopKRouter"


def patches() -> list[Patch]:
    return [
        wrap(_ROUTER, "__init__", building_router, "makes it our subclass where MindSpeed-LLM's flags route otherwise"),
        wrap(
            _ROUTER,
            "_apply",
            keeping_wide_buffers,
            "a 16-bit model counts tokens in 16 bits, which stop at 256, and may round the expert bias that it loads",
        ),
        wrap(
            "megatron.core.transformer.transformer_config:TransformerConfig",
            "__post_init__",
            allowing_biased_softmax,
            "MindSpeed-LLM allows an expert bias with softmax scores",
        ),
        wrap(
            "megatron.core.transformer.moe.shared_experts:SharedExpertMLP",
            "__init__",
            layers.building_shared_experts,
            "adds the gate of --shared-expert-gate, whatever the spec",
        ),
        wrap(
            "megatron.core.transformer.transformer_block:TransformerBlock",
            "_build_layers",
            layers.building_dense_layers,
            "--first-k-dense-replace also holds where one spec stands for every layer",
        ),
        *by_release.patches(),
    ]


def loop_patches() -> Iterator[Patch]:
    reason = "the loop knows only Megatron's auxiliary losses, and averages them over no-op layers too"
    yield wrap(*by_release.REPORTER, logs.reporting, reason)


def building_router(init: Function) -> Function:
    def build(router: TopKRouter, config: Config, *args: object, **kwargs: object) -> None:
        options = active.options()
        # An MoE layer may be built alone, from a config that is older than `enable()`.
        RouterFlags.configure(options, config)
        refuse(RouterFlags.model_problems(options, config))
        is_ours = differs_from_stock(options, config)
        if is_ours and type(router) is not TopKRouter:
            raise ValueError(f"MindSpeed-LLM's router flags need Megatron's TopKRouter, not {type(router).__name__}")
        init(router, config, *args, **kwargs)
        if is_ours:
            router.__class__ = Router
            router.follow(options)
        if flags := unread(options, config):
            _announce_unread(", ".join(flags), balancing_type(config), config.moe_router_score_function)

    return build


@cache
def _announce_unread(flags: str, kind: str, scores: str) -> None:
    message = f"as in MindSpeed-LLM, these do not affect a router of type {kind} with {scores} scores: {flags}"
    announce(f"mindspeed_npu: {message}", logging.WARNING)


def keeping_wide_buffers(apply: Function) -> Function:
    def convert(router: TopKRouter, *args: object, **kwargs: object) -> object:
        before = dict(router.named_buffers(recurse=False))
        result = apply(router, *args, **kwargs)
        for name, buffer in before.items():
            if (converted := getattr(router, name)).element_size() < buffer.element_size():
                setattr(router, name, buffer.to(converted.device))
        return result

    return convert


def allowing_biased_softmax(post_init: Function) -> Function:
    def check(config: Config) -> None:
        is_biased = config.moe_router_enable_expert_bias
        config.moe_router_enable_expert_bias = is_biased and config.moe_router_score_function != "softmax"
        try:
            post_init(config)
        finally:
            config.moe_router_enable_expert_bias = is_biased

    return check
