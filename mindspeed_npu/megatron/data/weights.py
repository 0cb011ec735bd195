"""Where training starts from. MindSpeed-LLM converts HuggingFace weights on the way, and we do not."""

import inspect
import logging
from pathlib import Path

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags import dashed
from mindspeed_npu.megatron.flags.idle import announce
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Args

_TRACKER = "latest_checkpointed_iteration.txt"


def find_start(options: Options, args: Args) -> None:
    """Points `args` at the converted weights, or raises where Megatron would go on with random ones."""
    for name in ("load", "pretrained_checkpoint"):
        if (folder := getattr(args, name)) and not _is_checkpoint(folder) and _is_huggingface(Path(folder)):
            setattr(args, name, _converted(options, args, name))
    if options.enable_hf2mg_convert and not any(map(_is_checkpoint, (args.load, args.pretrained_checkpoint))):
        raise ValueError(
            f"--enable-hf2mg-convert starts from weights, but --load {args.load or '(not given)'} holds neither "
            "HuggingFace's nor Megatron's. To start from random weights, leave that flag out"
        )
    if options.enable_mg2hf_convert:
        announce(
            "mindspeed_npu: despite --enable-mg2hf-convert, no HuggingFace weights will be written. "
            "Convert the checkpoints in --save with MindSpeed-LLM's convert_ckpt_v2.py",
            logging.WARNING,
        )


def _is_checkpoint(folder: str | None) -> bool:
    return bool(folder and Path(folder, _TRACKER).is_file())


def _is_huggingface(path: Path) -> bool:
    patterns = ("*.safetensors", "pytorch_model*.bin", "*.safetensors.index.json", "pytorch_model*.index.json")
    return any(path.match(pattern) or any(path.glob(pattern)) for pattern in patterns)


def _converted(options: Options, args: Args, name: str) -> str:
    folder = getattr(args, name)
    tp, pp, ep = args.tensor_model_parallel_size, args.pipeline_model_parallel_size, args.expert_model_parallel_size
    converted = options.mg_save_dir or str(Path(folder, f"megatron_cache_tp{tp}pp{pp}ep{ep}"))
    if not _is_checkpoint(converted):
        raise ValueError(
            f"{dashed(name)} {folder} holds HuggingFace weights, which mindspeed_npu does not convert, and Megatron "
            f"would pass over. Convert them with MindSpeed-LLM's convert_ckpt_v2.py, for TP {tp}, PP {pp} and EP {ep}, "
            f"into {converted}, and start again"
        )
    announce(f"mindspeed_npu: starting from the converted weights in {converted}")
    return converted


def loading_loosely(load_checkpoint: Function) -> Function:
    def load(*args: object, **kwargs: object) -> object:
        call = inspect.signature(load_checkpoint).bind(*args, **kwargs)
        if active.options().load_checkpoint_loosely:
            call.arguments["strict"] = False
        return load_checkpoint(*call.args, **call.kwargs)

    return load
