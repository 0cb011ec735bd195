"""A frame while its step runs, and while its fingerprints travel to the host."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from conformance.locate import Phase, Point
from conformance.recording.frames import BUCKETS, PROJECTIONS, Entry, Frame

# Of a tensor without elements.
EMPTY = np.zeros((1, 2, PROJECTIONS + 1, BUCKETS), np.float32)


class Draft:
    def __init__(self) -> None:
        self.microbatches = 0
        self._entries: dict[Point, Entry] = {}
        self._prints: dict[Point, Tensor] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def add(self, entry: Entry, print_: Tensor | None) -> None:
        """To what earlier microbatches, or other pieces on this rank, gave for the same point."""
        point = entry.place.point
        if (known := self._entries.get(point)) is not None:
            place = known.place if known.place.shape == entry.place.shape else known.place._replace(shape=None)
            counts = known.elements + entry.elements, known.samples + entry.samples
            entry = Entry(place, 0, *counts, known.random ^ entry.random)
        self._entries[point] = entry
        if print_ is not None:
            self._prints[point] = self._prints[point] + print_ if point in self._prints else print_

    def forget(self, phase: Phase) -> None:
        for point in [point for point in self._entries if point.phase == phase]:
            del self._entries[point], self._prints[point]

    def send(self, ran: Iterable[Point], frame: Frame) -> "Parcel":
        """Fills in the frame, with the activations in the order in which they `ran`."""
        by_device: defaultdict[torch.device, dict[int, Tensor]] = defaultdict(dict)
        for print_ in self._prints.values():
            by_device[print_.device][id(print_)] = print_
        numbers = {key: number for number, key in enumerate(chain(*by_device.values()), 1)}
        entries = [
            self._entries[point]._replace(print=numbers.get(id(self._prints.get(point)), 0))
            for point in dict.fromkeys([*ran, *self._entries])
            if point in self._entries
        ]
        stacks = [torch.stack(list(own.values())) for own in by_device.values()]
        return Parcel(replace(frame, microbatches=self.microbatches, entries=entries), stacks)


class Parcel:
    def __init__(self, frame: Frame, stacks: list[Tensor]) -> None:
        self._frame, self._on_host, self._events = frame, [], []
        for prints in stacks:
            if not prints.is_cpu:
                stream = torch.get_device_module(prints.device).current_stream(prints.device)
                pinned = torch.empty_like(prints, device="cpu", pin_memory=True)
                prints = pinned.copy_(prints, non_blocking=True)
                self._events.append(stream.record_event())
            self._on_host.append(prints)

    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def open(self) -> Frame:
        """Waits for the device, unless it `has_arrived`."""
        for event in self._events:
            if not event.query():
                event.synchronize()
        return replace(self._frame, prints=np.concatenate([EMPTY, *(each.numpy() for each in self._on_host)]))
