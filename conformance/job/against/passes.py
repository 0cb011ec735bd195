"""The training rule for one batch. Where it is broken, each module is judged on MindSpeed's own input to it."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from conformance.compare import allowed_training_error, rms
from conformance.job.against.records import LOGITS, ROUTING_MAP, Model, Record, Replayed, Seen, Site, biases_in
from conformance.job.against.symptom import Symptom
from conformance.locate import INPUT, INPUT_GRADIENT, OUTPUT, OUTPUT_GRADIENT, Order, Phase, Point, Suspect

# By stock's rank: its replay in 16 bits and in fp32, given the biases and the values that it is to go on from.
Replay = Callable[[Mapping[str, Tensor], Sequence[Seen]], list[list[Replayed]]]
Seats = Sequence[Mapping[Site, tuple[int, Tensor]]]

_ROUTED = (LOGITS, ROUTING_MAP)
_COMPARED = (INPUT, OUTPUT, OUTPUT_GRADIENT, INPUT_GRADIENT, *_ROUTED)
_WHOLE_LAYER = re.compile(r"|decoder\.layers\.\d+|mtp\.layers\.\d+\.transformer_layer")


@dataclass(frozen=True)
class _Judged:
    suspect: Suspect
    expected: str
    got: str


class Batch:
    """`gradients` is None for an evaluation."""

    def __init__(
        self, model: Model, stock: Model, dtype: torch.dtype, records: Sequence[Record], gradients: Tensor | None
    ) -> None:
        self._model, self._stock, self._dtype = model, stock, dtype
        self._records, self._gradients, self._seats = records, gradients, model.by_seat(records)
        self.worst_share, self.compared = 0.0, 0
        # Means over the tokens: MindSpeed's, and stock's.
        self.losses = (math.nan, math.nan)

    def judge(self, replay: Replay) -> list[Symptom]:
        biases = {name: bias for record in self._records for name, bias in biases_in(record, "before").items()}
        free = replay(biases, self._leaders(lambda _, site: site.point.tensor in _ROUTED))
        order = Order(ran for replayed, _ in free for ran in replayed.ran)
        points = [_comparable(seat, replayed.seen) for seat, (replayed, _) in zip(self._seats, free, strict=True)]
        self.losses = (
            _mean_loss([{site: values for site, (_, values) in seat.items()} for seat in self._seats]),
            _mean_loss([replayed.seen for replayed, _ in free]),
        )
        # Inside a layer, two implementations may legally hand on other tensors. Those only explain.
        judged = list(self._compared(free, [list(filter(_decides, each)) for each in points]))
        self.worst_share = max((each.suspect.distance for each in judged), default=0.0)
        self.compared = len(judged)
        if self.worst_share <= 1:
            return []
        led = replay(biases, self._leaders(lambda seat, site: site.point in points[seat]))
        if own := _one_for_each_module(list(self._compared(led, points)), order):
            # Where backward was not led, a gradient may have inherited any error, so the first stands for all.
            led_back = tuple(f"{point.module}." for each in points for point in each if point.phase == Phase.BACKWARD)
            unled = [
                each
                for each in own
                if each.suspect.point.phase == Phase.GRADIENTS
                and not f"{each.suspect.point.module}.".startswith(led_back)
            ]
            found = [self._symptom(each, order, "on MindSpeed's own input") for each in own if each not in unled]
            if unled and (led_back or not found):
                first = self._symptom(unled[0], order, "")
                found.append(replace(first, cause="pass of backward", title=f"{first.title}, or inherits it"))
            return found
        return [self._symptom(_one_for_each_module(judged, order)[0], order, "")]

    def _leaders(self, is_led: Callable[[int, Site], bool]) -> list[Seen]:
        return [
            {site: values for site, (_, values) in seat.items() if is_led(index, site)}
            for index, seat in enumerate(self._seats)
        ]

    def _compared(self, replays: list[list[Replayed]], points: Sequence[Sequence[Point]]) -> Iterator[_Judged]:
        for seat, (lower, exact), own in zip(self._seats, replays, points, strict=True):
            sites = defaultdict[Point, list[Site]](list)
            for site in seat:
                sites[site.point].append(site)
            for point in own:
                rank, actual = seat[sites[point][0]][0], torch.cat([seat[site][1] for site in sites[point]])
                stock = [torch.cat([each.seen[site] for site in sites[point]]) for each in (lower, exact)]
                if point.tensor != ROUTING_MAP:
                    yield self._by_rule(point, rank, actual, *stock)
                elif flips := int((actual != stock[1]).any(-1).sum()):
                    got = f"{flips} of {actual[..., 0].numel()} tokens go to other experts, with no tie to explain it"
                    yield _Judged(Suspect(point, rank, 1.0 + flips), "stock's choices from the same logits", got)
        if self._gradients is not None:
            yield from self._in_gradients(self._gradients, replays)
            yield from self._in_biases(*(each.biases for each in replays[0]))

    def _in_gradients(self, gradients: Tensor, replays: list[list[Replayed]]) -> Iterator[_Judged]:
        wholes = [self._stock.whole([each[side].gradients for each in replays]) for side in (0, 1)]
        ours, lower, exact = map(self._model.by_key, (gradients, *wholes))
        holders = torch.zeros(self._model.size, dtype=torch.long)
        for rank, record in reversed(list(enumerate(self._records))):
            holders[self._model.positions(rank, record.tensors["gradients"])] = rank
        for key, ranks in self._model.by_key(holders).items():
            module, _, name = key.rpartition(".")
            rank = int(ranks.flatten()[(ours[key] - exact[key]).abs().argmax()])
            point = Point(Phase.GRADIENTS, module, f"gradient of {name}")
            yield self._by_rule(point, rank, ours[key], lower[key], exact[key])

    def _in_biases(self, lower: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> Iterator[_Judged]:
        """An expert bias moves by the signs of counts, which the same routing makes the same.

        A 16-bit model of Megatron 0.12 counts in 16 bits, and so rounds the rate. MindSpeed-LLM's does not.
        """
        for rank, record in enumerate(self._records):
            for name, bias in biases_in(record, "after").items():
                if not any(torch.equal(bias, each[name]) for each in (lower, expected)):
                    suspect = Suspect(Point(Phase.UPDATE, name, "expert_bias"), rank, math.inf)
                    yield _Judged(suspect, *(" ".join(f"{x:.4g}" for x in each) for each in (expected[name], bias)))

    def _by_rule(self, point: Point, rank: int, actual: Tensor, lower: Tensor, exact: Tensor) -> _Judged:
        error, allowed = rms(actual - exact), allowed_training_error(lower, exact, self._dtype)
        share = 0.0 if error == 0 else error / allowed if allowed > 0 and math.isfinite(error) else math.inf
        if share <= 1:
            return _Judged(Suspect(point, rank, share), "", "")
        worst = int((actual - exact).abs().argmax())
        return _Judged(
            Suspect(point, rank, share),
            f"an RMS error of at most {allowed:.3g} against stock in fp32, whose RMS is {rms(exact):.3g}",
            f"{error:.3g}, which is {share:.3g} times that; the worst element is "
            f"{actual.flatten()[worst]:.6g} for {exact.flatten()[worst]:.6g}",
        )

    def _symptom(self, judged: _Judged, order: Order, condition: str) -> Symptom:
        found = order.difference(judged.suspect, "", 0)
        module = found.module or ""
        kind = self._model.classes.get(module) or re.sub(r"\.\d+", "", module)
        return Symptom(
            f"pass of {kind}" if condition else "pass",
            f"{kind.rpartition('.')[2] or 'the model'} gives a wrong {found.tensor}",
            f"{judged.expected}, {condition}" if condition else judged.expected,
            judged.got,
            found.rank,
            module,
            found.tensor,
            is_of_pass=True,
        )


def _decides(point: Point) -> bool:
    return point.tensor in _ROUTED or (point.tensor == OUTPUT and bool(_WHOLE_LAYER.fullmatch(point.module)))


def _comparable(seat: Mapping[Site, tuple[int, Tensor]], stock: Seen) -> list[Point]:
    """The points that both sides passed alike. A linear that has added its bias is not one that hands it on."""

    def outline(seen: Mapping[Site, Tensor]) -> dict[Point, object]:
        shapes, outputs = defaultdict[Point, set[object]](set), defaultdict[str, set[str]](set)
        for (point, microbatch), values in seen.items():
            shapes[point].add((microbatch, values.shape))
            outputs[point.module] |= {point.tensor} if point.tensor.startswith(OUTPUT) else set()
        return {point: (shapes[point], point.tensor == OUTPUT and outputs[point.module]) for point in shapes}

    theirs, ours = outline({site: values for site, (_, values) in seat.items()}), outline(stock)
    alike = [point for point in theirs if point.tensor in _COMPARED and theirs[point] == ours.get(point)]
    # Queries and keys may have their channels in any order, or share out the scale otherwise.
    return [point for point in alike if point.tensor != INPUT_GRADIENT or not point.module.endswith("core_attention")]


def _one_for_each_module(judged: Sequence[_Judged], order: Order) -> list[_Judged]:
    """The first of each. A module whose output is wrong has wrong gradients too, and so have its parts."""

    def lies_in(inner: str, outer: str) -> bool:
        return inner == outer or (inner.startswith(f"{outer}.") and not _WHOLE_LAYER.fullmatch(outer))

    firsts: dict[str, _Judged] = {}
    differing = (each for each in judged if each.suspect.distance > 1)
    for each in sorted(differing, key=lambda each: (order.key(each.suspect.point), -each.suspect.distance)):
        module = order.culprit(each.suspect.point)
        if each.suspect.point.phase == Phase.GRADIENTS:
            # Not every part of a block is led, so one may have inherited the error.
            module = re.sub(r"(\.self_attention|\.mlp)\..*", r"\1", module)
        if not any(lies_in(module, known) or lies_in(known, module) for known in firsts):
            firsts[module] = each
    return list(firsts.values())


def _mean_loss(seats: Sequence[Seen]) -> float:
    losses = [values for seen in seats for site, values in seen.items() if site.point[1:3] == ("", OUTPUT)]
    return torch.cat([each.flatten() for each in losses]).mean().item() if losses else math.nan
