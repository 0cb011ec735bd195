"""The rows. Each is the module of its name, with a function `measure(bench)`."""

from collections.abc import Callable
from dataclasses import dataclass

from conformance.run.devices import Device


def _megatron(device: Device, size: str) -> dict[str, str]:
    return {"megatron": "megatron-core"}


def _codec_data(device: Device, size: str) -> dict[str, str]:
    return {"transformers": "transformers"} if size == "full" else {}


def _codec_peers(device: Device, size: str) -> dict[str, str]:
    codecs = {"zipnn": "zipnn", "zstandard": "zstandard"} if device.kind == "cpu" else {}
    return codecs | _codec_data(device, size)


@dataclass(frozen=True)
class Row:
    title: str
    # The modules that it needs besides torch, each with the distribution that has it.
    peers: Callable[[Device, str], dict[str, str]] = lambda *_: {}
    by_default: bool = True


# Rows that patch torch for Megatron come last, since tiny rows share a process.
ROWS = {
    "codec": Row("Codec", _codec_peers),
    "adamw": Row("MasterAdamW"),
    "experts": Row("grouped_mlp, forward and backward"),
    "norm-linear": Row("norm_linear, forward and backward"),
    "param-sync": Row("Parameter sync at DP 2 x EP 2", _megatron),
    "step": Row("A whole Megatron step", _megatron),
    "shares": Row("Each feature alone in that step", _megatron, by_default=False),
    "watch": Row("Watching that step", _megatron, by_default=False),
    "growth": Row(
        "Ten times each size", lambda *setting: _megatron(*setting) | _codec_data(*setting), by_default=False
    ),
}
