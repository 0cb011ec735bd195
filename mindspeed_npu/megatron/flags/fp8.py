"""The flags of FP8. Megatron has most of them too, so None leaves the choice to the TransformerConfig."""

from dataclasses import dataclass

from mindspeed_npu.megatron.flags import Effect, FlagGroup, spell, switch, value

_RECIPES = ("delayed", "tensorwise", "blockwise", "mxfp8", "mxfp8-32x32")


@dataclass(frozen=True, kw_only=True)
class Fp8Flags(FlagGroup):
    fp8_format: str | None = value(
        str, "run matmuls on 8-bit floats", Effect.ROUNDS, choices=("e4m3", "hybrid", "hif8")
    )
    fp8_recipe: str | None = value(str, "how scales are chosen", Effect.ROUNDS, choices=_RECIPES)
    fp8_margin: int | None = value(int, "delayed scaling: powers of two kept as headroom", Effect.ROUNDS)
    fp8_interval: int | None = value(int, "delayed scaling: calls between recorded maxima", Effect.ROUNDS, least=1)
    fp8_amax_history_len: int | None = value(int, "delayed scaling: maxima remembered", Effect.ROUNDS, least=1)
    fp8_amax_compute_algo: str | None = value(
        str, "delayed scaling: the maximum used", Effect.ROUNDS, choices=("most_recent", "max")
    )
    use_gmm_fp8: bool = switch("keep the experts out of --fp8-format", Effect.ROUNDS, default=True)

    def check(self) -> None:
        if self.fp8_format == "hif8" and self.fp8_recipe not in (None, "tensorwise"):
            raise ValueError(f"{spell('fp8_format')} hif8 needs {spell('fp8_recipe')} tensorwise")
