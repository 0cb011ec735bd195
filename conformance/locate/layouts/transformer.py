"""How the tensors between the modules of Megatron's GPT are split.

Shapes: B samples, S positions, H features, N heads of width D, T tokens.
"""

import re
from typing import Any

from torch import Tensor

from conformance.locate.layouts import slots
from conformance.locate.layouts.placement import Cut, Sharding
from conformance.locate.layouts.slots import Slots
from conformance.locate.names import Named, is_a
from conformance.locate.points import INPUT, OUTPUT

_TOKENS = {INPUT, *(f"{INPUT} {name}" for name in ("position_ids", "labels", "loss_mask"))}
_TAKE_TOKENS = ("embedding", "word_embeddings", "position_embeddings")
_HEADS = {INPUT, f"{INPUT} key", f"{INPUT} value"}
# They take and return the residual stream, or what has its layout.
_IN_STREAM = re.compile(r".*(embedding|layers\.\d+|norm|self_attention|mlp|shared_experts|dropout|_down_proj|router)")


class Transformer:
    def __init__(self, model: Slots) -> None:
        self._model, self._grid = model, model.grid
        self._is_packed, self._samples = False, 1

    def viewed(self, owner: Named, name: str, values: Tensor) -> Tensor:
        """With the axes that it has in every layout."""
        if owner.name.endswith(".router"):
            if name == INPUT and values.dim() == 3:
                self._samples = values.shape[1]
            elif name.startswith(OUTPUT) and values.dim() == 2 and not len(values) % self._samples:
                return values.reshape(-1, self._samples, values.shape[1])
        return values.transpose(0, 1) if _is_transposed(owner, name) else values

    def sharding(self, owner: Named, name: str, tensor: Tensor) -> Sharding | None:
        """`name` is that of a forward point: a gradient is split as its tensor is."""
        config, grid = self._model.transformer_config(owner), self._grid
        # Under context parallelism each packed document is dealt out on its own.
        self._is_packed |= name.startswith(f"{INPUT} packed_seq_params")
        last, dims = owner.name.rpartition(".")[2], tensor.dim()
        if self._model.moe_layer(owner) is not None:
            return self._routed(owner, name, tensor)
        if grid.cp.size > 1 and (self._is_packed or not is_zigzag(config)):
            return None
        if last == "router" and name.startswith(OUTPUT):
            return self._stream(config) if dims == 3 else None
        takes_tokens = last in _TAKE_TOKENS or is_a(owner.module, "GPTModel")
        if takes_tokens and (name in _TOKENS or (name == OUTPUT and last != "embedding")):
            return self._rows(owner, name, tensor)
        heads = (last == "core_attention" and name in _HEADS) or (last.endswith("norm") and name in (INPUT, OUTPUT))
        if heads and dims == 4:
            return self._sequence_first(grid.tp.cut(2))
        if name not in (INPUT, OUTPUT) or dims != 3 or ".core_attention." in owner.name:
            return None
        # Its linears are then handed whole sequences, and leave their sums to the dispatcher.
        if "shared_experts." in owner.name and config.moe_shared_expert_overlap:
            return None
        role = slots.role(owner.module)
        if (role, name) in ((slots.COLUMN, OUTPUT), (slots.ROW, INPUT)) or last == "core_attention":
            return self._sequence_first(*self._features(owner, name, tensor))._replace(
                padding=self._model.padding(owner, -1)
            )
        if role or is_a(owner.module, "TransformerBlock", "TransformerLayer") or _IN_STREAM.fullmatch(owner.name):
            return self._stream(config)
        return None

    def _stream(self, config: Any) -> Sharding:
        return self._sequence_first(*([self._grid.tp.cut(0)] if config.sequence_parallel else []))

    def _sequence_first(self, *cuts: Cut) -> Sharding:
        """[S, B, ...]"""
        return Sharding((self._grid.cp.cut(0, 2, mirrored=True), *cuts), 1, str(self._grid.dp.rank))

    def _rows(self, owner: Named, name: str, tensor: Tensor) -> Sharding | None:
        """Tokens and losses [B, S], and embeddings and logits [B, S, H]."""
        if tensor.dim() not in (2, 3):
            return None
        grid = self._grid
        rows = Sharding((grid.cp.cut(1, 2, mirrored=True),), 0, str(grid.dp.rank))
        if _is_transposed(owner, name):
            return rows._replace(cuts=(*rows.cuts, grid.tp.cut(1)))
        if is_a(owner.module, "GPTModel") and name == OUTPUT and tensor.dim() == 3:
            is_whole = tensor.shape[-1] == owner.module.vocab_size
            return rows._replace(
                cuts=rows.cuts if is_whole else (*rows.cuts, grid.tp.cut(2)), padding=self._model.padding(owner, -1)
            )
        return rows

    def _routed(self, owner: Named, name: str, tensor: Tensor) -> Sharding | None:
        """[T, H]. The ranks that share an expert get the same tokens, and return partial sums."""
        layer, grid = self._model.moe_layer(owner), self._grid
        if name not in (INPUT, OUTPUT) or tensor.dim() != 2 or is_a(layer.experts, "ExchangingExperts"):
            return None
        tp, role = self._model.tensor_parallel(owner), slots.role(owner.module)
        data = str((((grid.dp.rank * grid.cp.size + grid.cp.rank) * grid.tp.size) + grid.tp.rank) // tp.size)
        if (role, name) in ((slots.COLUMN, OUTPUT), (slots.ROW, INPUT)):
            return Sharding((tp.cut(1, self._model.halves(owner)),), 0, data)
        return Sharding(samples=0, data=data, addend=tp.rank if tp.size > 1 and name == OUTPUT else None)

    def of_gradient(self, owner: Named, sharding: Sharding, gradient: Tensor) -> Sharding:
        """The gradient of a partial sum is whole, and that of what several slices read is partial."""
        if self._model.moe_layer(owner) is None or sharding.cuts:
            return sharding
        tp = self._model.tensor_parallel(owner)
        return sharding._replace(addend=tp.rank if tp.size > 1 and sharding.addend is None else None)

    def _features(self, owner: Named, name: str, tensor: Tensor) -> list[Cut]:
        whole = getattr(owner.module, "output_size" if name == OUTPUT else "input_size", None)
        return [] if tensor.shape[-1] == whole else [self._grid.tp.cut(-1, self._model.halves(owner))]


def is_zigzag(config: object) -> bool:
    """MindSpeed's other kinds of context parallelism deal out the positions in ways of their own."""
    return getattr(config, "context_parallel_algo", None) in (None, "megatron_cp_algo")


def _is_transposed(owner: Named, name: str) -> bool:
    """An embedding that scatters the sequence returns [S, B, H], where others return [B, S, H]."""
    scatters = vars(owner.module).get("reduce_scatter_embeddings")
    return name == OUTPUT and bool(scatters) and slots.role(owner.module) == slots.VOCABULARY
