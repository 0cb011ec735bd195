"""Stock Megatron's name for each point of a model whose norms are fused into the linears that follow them."""

from conformance.locate.names import Model, joined, modules
from conformance.locate.points import INPUT, INPUT_GRADIENT, Point

_NORM_BEFORE = {
    "self_attention.linear_qkv": "input_layernorm",
    "mlp.linear_fc1": "pre_mlp_layernorm",
    "linear_q_up_proj": "q_layernorm",
    "linear_kv_up_proj": "kv_layernorm",
}
_FUSED = "layer_norm_"


class StockNames:
    def __init__(self, model: Model) -> None:
        self._norm_of: dict[str, str] = {}
        # These take the norm's input where stock's take its output.
        self._blocks: set[str] = set()
        for named in modules(model):
            for linear, norm in _NORM_BEFORE.items():
                if f".{named.name}".endswith(f".{linear}") and hasattr(named.module, f"{_FUSED}weight"):
                    self._norm_of[named.name] = joined(named.name.removesuffix(linear).rstrip("."), norm)
                    if "." in linear:
                        self._blocks.add(named.name.rpartition(".")[0])
        self._placeholders = set(self._norm_of.values())

    def of(self, point: Point) -> Point | None:
        """None if stock has no such tensor."""
        norm = self._norm_of.get(point.module)
        if point.kind is None and norm and _FUSED in point.tensor:
            return point._replace(module=norm, tensor=point.tensor.replace(_FUSED, ""))
        if point.module in self._placeholders and point.kind != INPUT:
            return None
        if point.tensor == INPUT_GRADIENT and norm:
            return point._replace(module=norm)
        if point.tensor in (INPUT, INPUT_GRADIENT) and (norm or point.module in self._blocks):
            return None
        return point
