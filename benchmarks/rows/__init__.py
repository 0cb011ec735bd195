"""The rows. Each is the module of its name, with a function `measure(bench)`."""

from collections.abc import Callable
from dataclasses import dataclass

from conformance.devices import Device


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
}
