"""MindSpeed's layers under our public names. They are built by their constructors, and given each call's tensors."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call

from conformance.against import trials
from conformance.probes.blame import only_their_errors, started
from conformance.probes.probe import split_flags
from conformance.run import evidence
from conformance.run.unsupported import CaseLeftOut

UNSUPPORTED = [
    "empty inputs",
    "RMSNorm with a bias",
    "argument checks",
    ("GEGLU in grouped experts", "grouped_mlp", lambda call: call.activation == "geglu"),
]

FUSED_LAYER = "megatron.core.extensions.transformer_engine.TELayerNormColumnParallelLinear"
GROUPED_MLP = "megatron.core.transformer.moe.experts.GroupedMLP"
_FLAGS = split_flags(
    "--num-experts 4 --moe-grouped-gemm --moe-use-legacy-grouped-gemm --disable-bias-linear --use-fused-rmsnorm "
    "--no-gradient-accumulation-fusion --bf16"
)
_DTYPE_FLAGS = {torch.bfloat16: "--bf16", torch.float16: "--fp16"}
_ACTIVATIONS = {"swiglu": F.silu, "gelu": F.gelu, "squared_relu": lambda x: F.relu(x).square()}


def norm_linear(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: str = "rms",
    eps: float = 1e-5,
    zero_centered_gamma: bool = False,
    group: dist.ProcessGroup | None = None,
    sequence_parallel: bool = False,
    recompute: bool = False,
) -> Tensor:
    """`recompute` is left to the probes, as MindSpeed's is a matter of the whole transformer layer."""
    size = group.size() if group else 1
    flags = {
        _DTYPE_FLAGS.get(x.dtype, ""): True,
        "--normalization RMSNorm --use-fused-rmsnorm": norm == "rms",
        "--apply-layernorm-1p": zero_centered_gamma,
        "--disable-bias-linear": bias is None,
        f"--tensor-model-parallel-size {size}": size > 1,
        "--sequence-parallel": sequence_parallel,
    }
    probes = ["test_the_output", "test_the_gradients", "test_tensor_parallelism"]
    with _calling(FUSED_LAYER, probes, flags, x.dtype) as config:
        # It stays set for the backward pass. Megatron was started without model parallelism, so that group is one rank.
        state = resolve_name("megatron.core.parallel_state")
        state._TENSOR_MODEL_PARALLEL_GROUP = group or state.get_model_parallel_group()
        config.normalization = "RMSNorm" if norm == "rms" else "LayerNorm"
        config.layernorm_epsilon, config.layernorm_zero_centered_gamma = eps, zero_centered_gamma
        config.tensor_model_parallel_size, config.sequence_parallel = size, sequence_parallel and size > 1
        options = {"gather_output": False, "bias": bias is not None, "skip_bias_add": False, "is_expert": False}
        layer = resolve_name(FUSED_LAYER)(
            x.shape[-1], len(weight) * size, config=config, init_method=config.init_method, **options
        )
        if norm == "layer" and norm_bias is None:
            norm_bias = torch.zeros_like(norm_weight)
        given = {"layer_norm_weight": norm_weight, "layer_norm_bias": norm_bias, "weight": weight, "bias": bias}
        # Megatron's layers take [sequence, batch, hidden].
        rows = x.reshape(len(x) if x.dim() > 1 else 1, -1, x.shape[-1])
        output: Tensor = functional_call(layer, {k: v for k, v in given.items() if v is not None}, rows)[0]
        return output.reshape(*([len(output), *x.shape[1:-1]] if x.dim() > 1 else []), len(weight))


def grouped_mlp(
    tokens: Tensor,
    w1: Tensor,
    w2: Tensor,
    tokens_per_expert: Tensor,
    probs: Tensor | None = None,
    *,
    activation: str = "swiglu",
    recompute: bool = False,
) -> Tensor:
    flags = {
        _DTYPE_FLAGS.get(tokens.dtype, ""): True,
        "--num-experts 4 --moe-grouped-gemm --moe-use-legacy-grouped-gemm --disable-bias-linear": True,
        "--swiglu": activation == "swiglu",
    }
    with _calling(GROUPED_MLP, ["test_the_moe_layer"], flags, tokens.dtype) as config:
        config.num_moe_experts, config.moe_ffn_hidden_size, config.hidden_size = w2.shape
        config.activation_func, config.gated_linear_unit = _ACTIVATIONS[activation], activation == "swiglu"
        experts = resolve_name(GROUPED_MLP)(len(w1), config)
        weights = {"weight1": w1.reshape(experts.weight1.shape), "weight2": w2.reshape(experts.weight2.shape)}
        probs = tokens.new_ones(len(tokens)) if probs is None else probs
        return functional_call(experts, weights, (tokens, tokens_per_expert, probs))[0]  # type: ignore[no-any-return]


@contextmanager
def _calling(seam: str, probes: Sequence[str], flags: Mapping[str, bool], dtype: torch.dtype) -> Iterator[Any]:
    """Yields a config of its own. A call that a finding already covers is left out, so as not to hide others."""
    chosen = split_flags(" ".join(flag for flag, applies in flags.items() if applies))
    if known := trials.predicting_failure(trials.recorded(), probes, chosen):
        evidence.current().count("calls left out behind a finding", 1)
        raise CaseLeftOut(f"behind the finding under {' '.join(known.flags) or 'no flags'}")
    evidence.current().flags = " ".join(chosen)
    config = copy.copy(_started(seam))
    config.params_dtype, config.perform_initialization = dtype, False
    config.bf16, config.fp16 = dtype == torch.bfloat16, dtype == torch.float16
    with only_their_errors():
        yield config


def _started(seam: str) -> Any:
    # Megatron seeds the generators as it starts, in the middle of a contract.
    with torch.random.fork_rng(devices=[]):
        return started(_FLAGS, [seam])
