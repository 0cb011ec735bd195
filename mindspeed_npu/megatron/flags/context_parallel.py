"""The flags of context parallelism. Megatron's own `--context-parallel-size` switches it on."""

from collections.abc import Iterator
from dataclasses import dataclass

from mindspeed_npu.megatron.flags import Effect, spell, value
from mindspeed_npu.megatron.flags.attention import AttentionFlags, window_of
from mindspeed_npu.megatron.protocols.config import Args, Config

RING, ULYSSES, HYBRID = "megatron_cp_algo", "ulysses_cp_algo", "hybrid_cp_algo"
# Other schedules for the same values, by MindSpeed's names and by Megatron's.
_RUN_AS_RING = ("kvallgather_cp_algo", "adaptive_cp_algo", "hybrid_adaptive_cp_algo")
_GATHERS = ("all_gather", "allgather")
_COMM_TYPES = ("p2p", "a2a", "a2a+p2p", *_GATHERS)
# Config fields that ask for another formula or another split, with the value at which they do not.
_NEUTRAL = {
    "softmax_type": "vanilla",
    "qk_clip": False,
    "log_max_attention_logit": False,
    "hybrid_context_parallel": False,
}


@dataclass(frozen=True, kw_only=True)
class ContextParallelFlags(AttentionFlags):
    context_parallel_algo: str = value(
        str,
        "how ranks that share a sequence attend: as a ring, by trading tokens for heads, or both",
        Effect.ROUNDS,
        RING,
        choices=(RING, ULYSSES, HYBRID, *_RUN_AS_RING),
    )
    ulysses_degree_in_cp: int | None = value(
        int, f"how many ranks trade tokens for heads under {HYBRID}", Effect.ROUNDS, least=1
    )

    def model_problems(self, config: Config) -> Iterator[str]:
        size = getattr(config, "context_parallel_size", None) or 1
        if size == 1:
            return
        context = f"{spell('context_parallel_size')} {size}"
        for name, neutral in _NEUTRAL.items():
            if (found := getattr(config, name, None)) not in (None, neutral):
                yield f"{context} needs {spell(name)} to be {neutral!r}, not {found!r}"
        if len(kinds := _comm_types(config)) > 1 or kinds[0] not in _COMM_TYPES:
            yield f"{spell('cp_comm_type')} must be one of {', '.join(_COMM_TYPES)} for all layers, not {kinds}"
            return
        degree, source = ulysses_degree(self, config)
        heads = config.num_attention_heads // config.tensor_model_parallel_size
        if not degree or size % degree:
            yield f"{source} must be a divisor of {context}, not {degree}"
        elif heads % degree:
            yield (
                f"{source} spreads each tensor-parallel rank's {heads} heads over {degree} ranks, which does not "
                f"divide them; {RING} takes any number"
            )
        elif degree != size and any(window_of(self, config, layer + 1) for layer in range(config.num_layers)):
            yield f"{context} takes a sliding window only with {spell('context_parallel_algo')} {ULYSSES}"

    def run_problems(self, args: Args) -> Iterator[str]:
        size, length = getattr(args, "context_parallel_size", None) or 1, getattr(args, "seq_length", None)
        if size == 1 or not length:
            return
        slices = args.tensor_model_parallel_size if args.sequence_parallel else 1
        # A rank holds two chunks, and sequence parallelism slices the pair.
        if length % (multiple := size * (slices if slices % 2 == 0 else 2 * slices)):
            yield f"{spell('context_parallel_size')} {size} needs {spell('seq_length')} to be a multiple of {multiple}"


def ulysses_degree(options: ContextParallelFlags, config: Config) -> tuple[int | None, str]:
    """How many ranks trade tokens for heads, and which flag says so. The ring has the rest."""
    algorithm, kind = options.context_parallel_algo, _comm_types(config)[0]
    if algorithm == HYBRID:
        return options.ulysses_degree_in_cp, spell("ulysses_degree_in_cp")
    if algorithm == RING and kind == "a2a+p2p":
        name = "hierarchical_context_parallel_sizes"
        return (getattr(config, name, None) or [None])[0], f"the first of {spell(name)}"
    if algorithm == RING and kind == "a2a":
        return config.context_parallel_size, f"{spell('cp_comm_type')} a2a"
    return config.context_parallel_size if algorithm == ULYSSES else 1, f"{spell('context_parallel_algo')} {algorithm}"


def replaced_by_ring(options: ContextParallelFlags, config: Config) -> str | None:
    """The schedule that was asked for, if the ring runs in its place."""
    asked = _comm_types(config)[0] if options.context_parallel_algo == RING else options.context_parallel_algo
    return asked if asked in (*_RUN_AS_RING, *_GATHERS) else None


def _comm_types(config: Config) -> list[str]:
    """Megatron's arguments hold a list, and its config a string or a list."""
    kinds = getattr(config, "cp_comm_type", None) or "p2p"
    return [kinds] if isinstance(kinds, str) else list(kinds)
