"""Reads and rewrites specs. A spec is a `ModuleSpec`, or in 0.19 also a `partial` of a class or of its classmethod."""

from dataclasses import replace
from functools import partial
from typing import Any

from megatron.core.transformer.moe import experts as stock_experts
from megatron.core.transformer.spec_utils import ModuleSpec

from mindspeed_npu.megatron.protocols.specs import Spec


def class_of(spec: object) -> object:
    """What the spec builds, or None if that cannot be told."""
    if isinstance(spec, partial):
        return getattr(spec.func, "__self__", spec.func)
    return spec.module if isinstance(spec, ModuleSpec) else None


def submodules_of(spec: Spec) -> Any:
    return spec.keywords.get("submodules") if isinstance(spec, partial) else spec.submodules


def with_submodules(spec: Spec, **changes: object) -> Spec:
    submodules = replace(submodules_of(spec), **changes)
    return partial(spec, submodules=submodules) if isinstance(spec, partial) else replace(spec, submodules=submodules)


def with_class(spec: Spec, module: type) -> Spec:
    return partial(module, *spec.args, **spec.keywords) if isinstance(spec, partial) else replace(spec, module=module)


def lacks_cuda_library(experts_spec: Spec) -> bool:
    """Whether the spec asks for GroupedMLP, which 0.19 has dropped, without the library that it computes with."""
    if not hasattr(stock_experts, "GroupedMLP") or class_of(experts_spec) is not stock_experts.GroupedMLP:
        return False
    try:
        stock_experts.gg.assert_grouped_gemm_is_available()
    except AssertionError:
        return True
    return False
