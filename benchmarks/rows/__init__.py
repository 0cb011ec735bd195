"""The rows. Each is the module of its name ("card-step" is card/step.py), with a function `measure(bench)`."""

from collections.abc import Callable
from dataclasses import dataclass

from conformance.run.devices import Device


def _megatron(device: Device, size: str) -> dict[str, str]:
    return {"megatron": "megatron-core"}


def _transformers(device: Device, size: str) -> dict[str, str]:
    return {"transformers": "transformers"}


def _codec_data(device: Device, size: str) -> dict[str, str]:
    return _transformers(device, size) if size == "full" else {}


def _codec_peers(device: Device, size: str) -> dict[str, str]:
    codecs = {"zipnn": "zipnn", "zstandard": "zstandard"} if device.kind == "cpu" else {}
    return codecs | _codec_data(device, size)


@dataclass(frozen=True)
class Row:
    title: str
    # The modules that it needs besides torch, each with the distribution that has it.
    peers: Callable[[Device, str], dict[str, str]] = lambda *_: {}
    by_default: bool = True
    # These, and no others, are a real card's default.
    for_cards: bool = False


# Rows that patch torch for Megatron come last, since tiny rows share a process.
ROWS = {
    "codec": Row("Codec", _codec_peers),
    "adamw": Row("MasterAdamW"),
    "experts": Row("grouped_mlp, forward and backward"),
    "norm-linear": Row("norm_linear, forward and backward"),
    "card-codec": Row("Codec, at a card's size", _transformers, for_cards=True),
    "card-activations": Row("Saved activations of 8 layers of Qwen3-1.7B", _transformers, for_cards=True),
    "card-adamw": Row("MasterAdamW, at a card's size", for_cards=True),
    "card-moe": Row("The MoE block of Qwen3-30B-A3B", for_cards=True),
    "card-norm-linear": Row("norm_linear, at a card's size", for_cards=True),
    "card-step": Row("A whole Megatron step on 4 layers of Qwen3-30B-A3B", _megatron, for_cards=True),
    "param-sync": Row("Parameter sync at DP 2 x EP 2", _megatron),
    "step": Row("A whole Megatron step", _megatron),
    "shares": Row("Each feature alone in that step", _megatron, by_default=False),
    "watch": Row("Watching that step", _megatron, by_default=False),
    "record": Row("Recording that step", _megatron, by_default=False),
    "growth": Row(
        "Ten times each size", lambda *setting: _megatron(*setting) | _codec_data(*setting), by_default=False
    ),
}
