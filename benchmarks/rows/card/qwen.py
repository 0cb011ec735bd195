"""Layers of Qwen3-1.7B with random weights, so that nothing has to be downloaded."""

from importlib import import_module

import torch
from torch import Tensor

from benchmarks.bench import Bench

_FULL = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}
_TINY = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
_VOCABULARY = 1024


def model_and_tokens(bench: Bench, layers: int) -> tuple[torch.nn.Module, Tensor]:
    transformers = import_module("transformers")
    sizes = _TINY if bench.tiny else _FULL
    config = transformers.Qwen3Config(**sizes, num_hidden_layers=layers, vocab_size=_VOCABULARY, use_cache=False)
    with bench.device:
        model = transformers.Qwen3Model(config).bfloat16().train()
    return model, torch.randint(_VOCABULARY, (2, 32 if bench.tiny else 4096)).to(bench.device)
