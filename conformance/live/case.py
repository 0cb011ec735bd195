"""A sample of one call, and its file. docs/internals/formats.md specifies the format."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from conformance.system.memory import available_bytes

FORMAT, VERSION = "mindspeed-conformance case", "1"


class CaseError(ValueError):
    """The file holds no case that can be judged. The message says why."""


@dataclass
class Case:
    """Tensors are on the host, and share no memory with the run. `origin` is for people; no verdict depends on it."""

    operator: str
    settings: dict[str, Any]
    tensors: dict[str, Tensor]
    origin: dict[str, Any] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        # safetensors refuses strides and shared memory.
        tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in self.tensors.items()}
        text = json.dumps({"operator": self.operator, "settings": self.settings, "origin": self.origin})
        return save(tensors, {"format": FORMAT, "version": VERSION, "case": text, "sha256": _digest(text, tensors)})

    @classmethod
    def read(cls, path: Path) -> "Case":
        try:
            if not path.is_file():
                raise CaseError("it is a folder" if path.is_dir() else "there is no such file")
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                _check_format(metadata)
                if 2 * path.stat().st_size > available_bytes():
                    raise MemoryError
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 - no dict
        except OSError as error:
            raise CaseError(f"it cannot be read: {error}") from None
        except (MemoryError, RuntimeError):  # torch reports a failed mapping or allocation as a RuntimeError
            raise CaseError(f"at {path.stat().st_size / 2**30:.3g} GiB, it is too large for the memory here") from None
        except SafetensorError as error:
            raise CaseError(f"it is damaged, or is no safetensors file ({error})") from None
        text = metadata.get("case", "")
        if _digest(text, tensors) != metadata.get("sha256"):
            raise CaseError("it is damaged: its contents do not match its checksum")
        try:
            fields = json.loads(text)
            return cls(str(fields["operator"]), dict(fields["settings"]), tensors, dict(fields["origin"]))
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise CaseError(f"its description is not that of a case ({error!r})") from None


def _check_format(metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise CaseError("it is a safetensors file, but not one that conformance.watch saved")
    if metadata.get("version") != VERSION:
        raise CaseError(
            f"it has format version {metadata.get('version')!r}, and this release reads version {VERSION}: "
            "upgrade mindspeed-conformance"
        )


def _digest(text: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"\n{name} {dtype_name(tensor.dtype)} {list(tensor.shape)}\n".encode())
        if tensor.numel():
            digest.update(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
