"""Stand-ins for the extensions that MindSpeed compiles on first use. They take the arguments of its C++ bindings.

All but fused attention are formulas in torch's own operators, so they run on a card, the emulator or the CPU. A verdict
says nothing of the compiled code that they replace.
"""

from collections.abc import Callable

from conformance.against.errors import NoStandInError
from conformance.against.extensions import attention, matmuls, memory, optimizers, permutes, pointwise
from conformance.against.usage import note_use

_GROUPED = (matmuls.npu_gmm, matmuls.npu_gmm_backward, matmuls.npu_gmm_backward_fusion)
STAND_INS: dict[str, tuple[Callable[..., object], ...]] = {
    "algorithm": (memory.reuse_data_ptr,),
    "fusion_attention_v2": (attention.npu_fusion_attention_v2, attention.npu_fusion_attention_grad_v2),
    "grouped_matmul": _GROUPED,
    "grouped_matmul_v2": _GROUPED,
    # These hold one function, under its own name.
    **{
        function.__name__: (function,)
        for function in (
            attention.npu_ring_attention_update,
            matmuls.npu_groupmatmul_add_fp32,
            matmuls.npu_matmul_add_fp32,
            optimizers.npu_apply_fused_adamw_v2,
            optimizers.npu_apply_fused_ema_adamw,
            permutes.npu_moe_token_permute,
            permutes.npu_moe_token_unpermute,
            pointwise.npu_dropout_add_layer_norm,
            pointwise.npu_rotary_position_embedding,
            pointwise.rms_norm,
            pointwise.swiglu,
        )
    },
}


class Extension:
    """What a builder's `load()` gives. Some are loaded on import and never called, so only a call can be refused."""

    def __init__(self, name: str) -> None:
        self._name = name

    @property
    def __file__(self) -> str:
        raise NoStandInError(f"MindSpeed's library {self._name} has no stand-in.")

    def __getattr__(self, function: str) -> Callable[..., object]:
        if function.startswith("_"):
            raise AttributeError(function)
        name = f"{self._name}.{function}"
        stand_in = next((each for each in STAND_INS.get(self._name, ()) if each.__name__ == function), None)

        def call(*args: object, **kwargs: object) -> object:
            if stand_in is None:
                raise NoStandInError(f"MindSpeed's extension {name} has no stand-in.")
            note_use(name)
            return stand_in(*args, **kwargs)

        return call
