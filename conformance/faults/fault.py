"""What a fault is: a few replacements in the source of `mindspeed_npu`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath


@dataclass(frozen=True)
class Edit:
    """Replaces `old`, which must stand exactly once in `file`, a path inside the package."""

    file: str
    old: str
    new: str


@dataclass(frozen=True)
class Fault:
    name: str
    feature: str
    symptom: str
    edits: tuple[Edit, ...]
    # The contract to try first. It saves time and decides nothing: if it passes, all the others run.
    hint: str
    # It lies in code that only an NPU runs, or shows only there.
    emulated: bool = False
    hangs: bool = False
    # The error that is the symptom, where it would otherwise be taken for an edit that no longer fits.
    raises: str | None = None

    @property
    def interpreted(self) -> bool:
        """It lies in a Triton kernel or its launcher, and so is tried in Triton's interpreter."""
        return any(PurePath(edit.file).stem.startswith("triton") for edit in self.edits)


@dataclass(frozen=True)
class Faults:
    """Declares the faults of one feature, whose hints lie in `folder` of the contracts unless they name another."""

    feature: str
    folder: str

    def __call__(
        self,
        name: str,
        symptom: str,
        edits: Mapping[str, Mapping[str, str]],
        hint: str,
        *,
        emulated: bool = False,
        hangs: bool = False,
        raises: str | None = None,
    ) -> Fault:
        """`edits` maps each file to its replacements."""
        listed = tuple(Edit(file, old, new) for file, changes in edits.items() for old, new in changes.items())
        hint = hint if "/" in hint else f"{self.folder}/{hint}"
        return Fault(name, self.feature, symptom, listed, hint, emulated, hangs, raises)
