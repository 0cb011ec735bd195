"""Reads a folder of `conformance.record` a frame at a time, and refuses what that never writes."""

import heapq
import json
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from conformance.locate import Phase, Point
from conformance.recording.frames import KINDS, SIZES, Entry, Frame, Place, Prints
from conformance.recording.writer import FILE_NAME, LENGTH, MAGIC, VERSION, Header

T = TypeVar("T")

# A step of a model with 100,000 tensors takes a third of these.
_MOST_BYTES, _MOST_ENTRIES = 2**26, 300_000
_LONGEST_TEXT, _MOST_AXES = 1000, 64


class RecordingError(Exception):
    """No verdict is possible."""


class Recording:
    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise RecordingError(f"{folder} is not a folder" if folder.exists() else f"{folder} does not exist")
        names = (FILE_NAME.fullmatch(path.name) for path in folder.iterdir() if path.is_file())
        found = {(int(name[2]), int(name[1])): folder / name[0] for name in names if name}
        if not found:
            raise RecordingError(f"{folder} holds no recording")
        ranks = min(found)[0]
        if any(count != ranks or rank >= count for count, rank in found):
            raise RecordingError(f"{folder} mixes the files of several runs")
        if len(found) < ranks:
            missing = next(rank for rank in range(ranks) if (ranks, rank) not in found)
            raise RecordingError(f"{folder} lacks rank {missing} of {ranks}: gather the files of all ranks there")
        self.folder = folder
        self._files = [_File(found[ranks, rank]) for rank in range(ranks)]
        self.headers = [file.header for file in self._files]

    @property
    def finished(self) -> bool:
        """Whether every rank came to its end. Known once `frames` has."""
        return all(file.finished for file in self._files)

    def frames(self) -> Iterator[list[Frame]]:
        """Of each rank, for the steps that all of them have."""
        return joined([file.frames() for file in self._files], lambda frame: frame.key)


class _File:
    def __init__(self, path: Path) -> None:
        self.path, self.finished = path, False
        with path.open("rb") as file:
            start = file.read(len(MAGIC) + LENGTH.size)
        self._offset = len(start)
        if not MAGIC.startswith(start[: len(MAGIC)]):
            raise RecordingError(f"{path} is not a recording")
        if len(start) > len(MAGIC) and (version := int.from_bytes(start[len(MAGIC) :], "little")) != VERSION:
            raise RecordingError(f"{path} has format version {version}, and this release reads {VERSION}: upgrade it")
        with self._refusing():
            if (block := self._next_block()) is None:
                raise RecordingError(f"{path} ends before its first step")
            facts = block[0]
            modules = {_a(str, name): [_a(str, word) for word in words] for name, words in facts["modules"].items()}
            if not all(modules.values()):
                raise ValueError("a module has no class")
            frozen = [_a(str, name) for name in facts["frozen"]]
            self.header = Header(_a(str, facts["device"]), _a(str, facts["torch"]), modules, frozen)

    def frames(self) -> Iterator[Frame]:
        places: list[Place] = []
        earlier: Prints = np.empty(0, np.float32)
        last = None
        with self._refusing():
            while (block := self._next_block()) is not None:
                if block[0].get("finished"):
                    self.finished = True
                    return
                frame, earlier = _frame(*block, places, earlier)
                if last is not None and frame.key <= last:
                    raise ValueError("its steps are out of order")
                last = frame.key
                yield frame

    def _next_block(self) -> tuple[dict[str, Any], bytes] | None:
        """None where a run that was killed left off. The file is opened anew, since a run may have thousands."""
        with self.path.open("rb") as file:
            file.seek(self._offset)
            length = int.from_bytes(file.read(LENGTH.size), "little")
            if length > _MOST_BYTES:
                raise ValueError(f"a step takes more than {_MOST_BYTES >> 20} MiB")
            packed = file.read(length)
        if not length or len(packed) < length:
            return None
        self._offset += LENGTH.size + length
        inflater = zlib.decompressobj()
        facts, _, arrays = inflater.decompress(packed, _MOST_BYTES).partition(b"\n")
        if not inflater.eof:
            raise ValueError(f"a step is incomplete, or takes more than {_MOST_BYTES >> 20} MiB")
        return _a(dict, json.loads(facts)), arrays

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError, zlib.error) as error:
            raise RecordingError(f"{self.path} is damaged: {type(error).__name__}: {error}") from None


def _frame(facts: dict[str, Any], arrays: bytes, places: list[Place], earlier: Prints) -> tuple[Frame, Prints]:
    """Also returns the fingerprints that the next frame may refer to."""
    count, (projections, buckets) = _a(int, facts["entries"]), SIZES[SIZES.index(tuple(facts["size"]))]
    if not 0 <= count <= _MOST_ENTRIES or len(facts["places"]) > count or facts["kind"] not in KINDS:
        raise ValueError(f"a step is of an unknown kind, or has more than {_MOST_ENTRIES:,} tensors")
    places += map(_place, facts["places"])
    data = np.frombuffer(arrays, np.uint8)
    table = data[: 40 * count].reshape(40, count).T.copy().view("<i8")
    table[:, :2] = table[:, :2].cumsum(0)
    stored = data[40 * count :].reshape(4, -1).T.copy().view("<f4").reshape(-1, 2, projections + 1, buckets)
    prints = np.concatenate([stored, earlier[::-1]]) if earlier.shape[1:] == stored.shape[1:] else stored
    if count and (
        table[:, [0, 2]].min() < 0 or not -len(prints) <= table[:, 1].min() <= table[:, 1].max() < len(stored)
    ):
        raise ValueError("a step refers to what it does not hold")
    entries = [Entry(places[place], *rest) for place, *rest in table.tolist()]
    step, microbatches = _a(int, facts["step"]), _a(int, facts["microbatches"])
    optimizer = _a(str, facts["optimizer"])
    arithmetic, scaled = [_a(str, name) for name in facts["arithmetic"]], _a(bool, facts["scaled"])
    return Frame(
        step, facts["kind"], _a(str, facts["layout"]), microbatches, arithmetic, scaled, optimizer, entries, prints
    ), stored


def _place(fields: list[Any]) -> Place:
    (phase, module, tensor, call), stage, dtype, tracked, columns, shape, piece, partial, scale = fields
    if len(shape or ()) > _MOST_AXES or not 0 < _a(float, scale) < math.inf:
        raise ValueError("a tensor has too many axes, or no scale")
    return Place(
        Point(Phase(_a(int, phase)), _a(str, module), _a(str, tensor), _a(int, call)),
        _a(int, stage),
        _a(str, dtype),
        _a(bool, tracked),
        _a(int, columns),
        None if shape is None else tuple(_a(int, length) for length in shape),
        _a(str, piece),
        _a(bool, partial),
        scale,
    )


def _a(kind: type[T], value: object) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"found {type(value).__name__} for {kind.__name__}")
    if (isinstance(value, str) and len(value) > _LONGEST_TEXT) or (isinstance(value, int) and abs(value) >= 2**63):
        raise ValueError("a name is too long, or a number too large")
    return value


def joined(streams: list[Iterator[T]], key: Callable[[T], tuple[int, ...]]) -> Iterator[list[T]]:
    """The items whose key every stream has. All streams are read to their ends."""
    for _, group in groupby(heapq.merge(*streams, key=key), key):
        if len(items := list(group)) == len(streams):
            yield items
