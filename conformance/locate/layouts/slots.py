"""What Megatron's layers are to tensor parallelism, by names that TransformerEngine's and MindSpeed's share."""

import re
import sys
from functools import cache
from typing import Any

from torch.nn import Module

from conformance.locate.layouts.grid import Axis, Grid
from conformance.locate.names import Named, is_a

COLUMN, ROW, VOCABULARY = "ColumnParallel", "RowParallel", "VocabParallelEmbedding"
_EXPERTS = re.compile(r"(.*)\.experts(?:\.|$)")


def role(module: Module) -> str | None:
    kind: type = type(module)
    return _role(kind)


@cache
def _role(kind: type) -> str | None:
    names = " ".join(base.__name__ for base in kind.__mro__)
    return next((each for each in (COLUMN, ROW, VOCABULARY) if each in names), None)


class Slots:
    def __init__(self, modules: list[Named], grid: Grid) -> None:
        self.grid = grid
        self._modules = {(named.stage, named.name): named for named in modules}
        self._slices: dict[Module, int] = {}
        self._configs: dict[tuple[int, str], Any] = {}
        for named in modules:
            own = (
                named.module.config if is_a(named.module, "GPTModel", "TransformerBlock", "TransformerLayer") else None
            )
            self._configs[named.stage, named.name] = own or self._configs.get(
                (named.stage, named.name.rpartition(".")[0])
            )
        # Megatron pads it to a multiple of the tensor-parallel size.
        tokenizer = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_TOKENIZER", None)
        self._vocabulary: int | None = getattr(tokenizer, "vocab_size", None)

    def transformer_config(self, named: Named) -> Any:
        """Of Megatron's transformer that this module is part of, or None."""
        return self._configs[named.stage, named.name]

    def module(self, named: Named, name: str) -> Any:
        """Of the same chunk, or None."""
        found = self._modules.get((named.stage, name))
        return None if found is None else found.module

    def parent(self, named: Named) -> Any:
        return self.module(named, named.name.rpartition(".")[0])

    def moe_layer(self, named: Named) -> Any:
        """The layer among whose routed experts this module is, or None."""
        match = _EXPERTS.match(named.name)
        layer = self.module(named, match[1]) if match else None
        return layer if hasattr(layer, "local_expert_indices") else None

    def tensor_parallel(self, named: Named) -> Axis:
        """An expert's slices are counted from its size."""
        layer = self.moe_layer(named)
        if layer is None:
            return self.grid.tp
        if layer not in self._slices:
            config = layer.config
            whole = len(layer.local_expert_indices) * config.moe_ffn_hidden_size * config.hidden_size
            own = sum(each.numel() for each in layer.experts.parameters() if each.dim() > 1)
            self._slices[layer] = round(whole * (3 if config.gated_linear_unit else 2) / max(own, 1))
        return self.grid.experts_cut(self._slices[layer])

    def halves(self, named: Named) -> int:
        config = getattr(self.moe_layer(named) or self.parent(named), "config", None)
        return 2 if getattr(config, "gated_linear_unit", False) and named.name.endswith("linear_fc1") else 1

    def padding(self, named: Named, axis: int) -> tuple[int, int] | None:
        is_padded = named.name.endswith(("word_embeddings", "output_layer")) or is_a(named.module, "GPTModel")
        return (axis, self._vocabulary) if is_padded and self._vocabulary else None
