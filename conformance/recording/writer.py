"""Appends a rank's frames to its file, each within a budget of bytes. docs/internals/formats.md has the format."""

import json
import re
import struct
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from conformance.recording.frames import SIZES, Frame, Place, Prints, shrunk, size_of

MAGIC, VERSION = b"mindspeed-conformance recording\n", 1
FILE_NAME = re.compile(r"rank-(\d+)-of-(\d+)\.fingerprints")
LENGTH = struct.Struct("<I")

# Legal runs drift apart, so the early steps tell most. 100 steps come to 9.6 MB at most, before compression.
_FIRST_BYTES, _EARLY_BYTES, _LATER_BYTES = 2_000_000, 200_000, 70_000
_EARLY_STEPS = 6
# A larger model has more tensors, and gets more bytes in proportion, up to this multiple.
_PARAMETERS, _MOST_MULTIPLE = 50_000_000, 8
_ENTRY_BYTES = 3


@dataclass(frozen=True)
class Header:
    device: str
    torch: str
    # By name: the class, and the names of its own parameters.
    modules: dict[str, list[str]]
    # The parameters that took no gradient as recording began.
    frozen: list[str]


class Writer:
    def __init__(self, folder: Path, rank: int, ranks: int, header: Header, parameters: int) -> None:
        """Raises FileExistsError on every rank of a run that would mix with an earlier one."""
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"rank-{rank}-of-{ranks}.fingerprints"
        names = (FILE_NAME.fullmatch(path.name) for path in folder.iterdir())
        if self.path.exists() or any(name and int(name[2]) != ranks for name in names):
            raise FileExistsError(f"{folder} holds a recording already: name another folder, or remove that one")
        self._file = self.path.open("xb")
        self._multiple = min(max(parameters / _PARAMETERS, 1), _MOST_MULTIPLE)
        self._places: dict[Place, int] = {}
        self._written: Counter[str] = Counter()
        self._earlier: dict[bytes, int] = {}
        self._earlier_size = -1
        self._file.write(MAGIC + LENGTH.pack(VERSION))
        self._append(vars(header))

    def write(self, frame: Frame) -> None:
        """Equal fingerprints are stored once, and those of the frame before, such as the weights', not again."""
        contents = [each.tobytes() for each in frame.prints]
        first = {content: index for index, content in enumerate(contents)}
        new = [index for content, index in first.items() if content not in self._earlier]
        size = _size_within(frame.prints[new], self._budget(frame.kind) - _ENTRY_BYTES * len(frame.entries))
        earlier = self._earlier if size == self._earlier_size else {}
        stored = [index for content, index in first.items() if content not in earlier]
        self._earlier, self._earlier_size = {contents[index]: number for number, index in enumerate(stored)}, size
        numbers = [self._earlier[each] if each in self._earlier else ~earlier[each] for each in contents]

        known = len(self._places)
        rows = [
            (self._places.setdefault(entry.place, len(self._places)), numbers[entry.print], *entry[2:])
            for entry in frame.entries
        ]
        table = np.array(rows, "<i8").reshape(-1, 5)
        table[:, :2] = np.diff(table[:, :2], axis=0, prepend=0)
        facts = {name: value for name, value in vars(frame).items() if name not in ("entries", "prints")}
        facts |= {"size": SIZES[size], "entries": len(table), "places": list(self._places)[known:]}
        # Bytes of the same significance lie together, where they compress.
        planes = shrunk(frame.prints[stored], size).astype("<f4").reshape(-1, 1).view(np.uint8).T
        self._append(facts, table.view(np.uint8).T.tobytes() + planes.tobytes())

    def finish(self) -> None:
        self._append({"finished": True})

    def close(self) -> None:
        self._file.close()

    def _budget(self, kind: str) -> int:
        self._written[kind] += 1
        count = self._written[kind]
        budget = _FIRST_BYTES if count == 1 else _EARLY_BYTES if count <= _EARLY_STEPS else _LATER_BYTES
        return int(self._multiple * budget)

    def _append(self, facts: object, arrays: bytes = b"") -> None:
        block = zlib.compress(json.dumps(facts, separators=(",", ":")).encode() + b"\n" + arrays, level=1)
        self._file.write(LENGTH.pack(len(block)) + block)
        self._file.flush()


def _size_within(prints: Prints, budget: int) -> int:
    """Empty buckets cost next to nothing."""
    filled = np.count_nonzero(prints[:, :, -1], axis=-1)
    for size in range(size_of(prints), len(SIZES)):
        projections, buckets = SIZES[size]
        if prints.itemsize * (projections + 1) * np.minimum(filled, buckets).sum() <= budget:
            break
    return size
