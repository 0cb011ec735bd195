"""What the ranks leave of a launch: one safetensors file for each rank and moment, and how it is put together.

A *flat* is a rank's parameters end to end, or only the shards that it owns. A *whole* is the model's, by key.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from conformance.job.spec import Spec
from conformance.locate import Phase, Point
from conformance.locate.order import Ran

SETUP = "setup"
LOGITS, ROUTING_MAP = "logits", "routing map"
# MindSpeed-LLM's names, and those of later Megatrons.
_RENAMED = {
    r"^final_layernorm": "decoder.final_layernorm",
    r"^mtp\.final_layernorms\.(\d+)": r"mtp.layers.\1.final_layernorm",
    r"\.mtp_model_layer\b": ".transformer_layer",
}
# Under its --mla-mm-split, the two parts of each head's rows.
_PARTS = {"linear_q_up_proj": ("linear_qk_nope", "linear_qk_rope"), "linear_kv_up_proj": ("linear_kv_nope", "linear_v")}


class Site(NamedTuple):
    point: Point
    microbatch: int


Seen = dict[Site, Tensor]


class Record(NamedTuple):
    tensors: Mapping[str, Tensor]
    facts: Mapping[str, Any]


class Replayed(NamedTuple):
    seen: Seen
    gradients: Tensor
    biases: dict[str, Tensor]
    ran: list[Ran]


def stock_name(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name


def write(folder: Path, name: str, rank: int, tensors: Mapping[str, Tensor], facts: Mapping[str, object]) -> None:
    """Whole or not at all, since the rank may be killed."""
    unfinished = folder / f"writing-{rank}"
    own = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    save_file(own, unfinished, {"facts": json.dumps(facts)})
    unfinished.rename(folder / f"{name}-{rank}.safetensors")


def read(folder: Path, name: str, ranks: int) -> list[Record]:
    """By rank. Empty unless every rank got that far."""
    paths, found = [folder / f"{name}-{rank}.safetensors" for rank in range(ranks)], []
    for path in paths if all(map(Path.exists, paths)) else ():
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 - it is no dict
            found.append(Record(tensors, json.loads(file.metadata()["facts"])))
        path.unlink()
    return found


def pass_tensors(seen: Seen, before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What a forward and backward pass showed, and the routers' expert biases around it."""
    return {
        **{json.dumps([*site.point, site.microbatch]): values for site, values in seen.items()},
        **{f"bias before {name}": bias for name, bias in before.items()},
        **{f"bias after {name}": bias for name, bias in after.items()},
    }


def biases_in(record: Record, when: str) -> dict[str, Tensor]:
    prefix = f"bias {when} "
    return {name.removeprefix(prefix): bias for name, bias in record.tensors.items() if name.startswith(prefix)}


def _seen_in(record: Record) -> Seen:
    sites = ((json.loads(name), values) for name, values in record.tensors.items() if name.startswith("["))
    return {Site(Point(Phase(site[0]), *site[1:4]), site[4]): values for site, values in sites}


class Model:
    """Where each rank's parameters lie in the whole model, under stock's keys, and which tokens each rank sees."""

    def __init__(self, job: Spec, setups: Sequence[Record]) -> None:
        self._job, self._setups = job, setups
        own_shapes = {key: tuple(shape) for setup in setups for key, shape in setup.facts["shapes"].items()}
        self.size = sum(map(math.prod, own_shapes.values()))
        numbers = _split(torch.arange(self.size), own_shapes)
        in_stock = dict(sorted(_as_stock(numbers, job).items()))
        self.shapes = {key: tuple(values.shape) for key, values in in_stock.items()}
        moved = torch.cat([values.flatten() for values in in_stock.values()]).argsort()
        self._positions = [
            moved[torch.cat([numbers[key].flatten() for key in setup.facts["shapes"]])[setup.tensors["positions"]]]
            for setup in setups
        ]
        self.classes: dict[str, str] = {name: kind for setup in setups for name, kind in setup.facts["classes"].items()}

    def by_key(self, whole: Tensor) -> dict[str, Tensor]:
        return _split(whole, self.shapes)

    def key_at(self, position: int) -> str:
        ends = torch.tensor([math.prod(shape) for shape in self.shapes.values()]).cumsum(0)
        return list(self.shapes)[int(torch.searchsorted(ends, position, right=True))]

    def positions(self, rank: int, flat: Tensor) -> Tensor:
        positions = self._positions[rank]
        return positions if len(flat) == len(positions) else positions[self._setups[rank].tensors["own"]]

    def whole(self, flats: Sequence[Tensor]) -> Tensor:
        """Of replicas, the lowest rank's. What no rank has is zero."""
        whole = torch.zeros(self.size)
        for rank, flat in reversed(list(enumerate(flats))):
            whole[self.positions(rank, flat)] = flat
        return whole

    def by_seat(self, records: Sequence[Record]) -> list[dict[Site, tuple[int, Tensor]]]:
        """What each of stock's ranks should see, with a rank that saw it. Stock has no stages, and whole sequences."""
        job, parts = self._job, defaultdict[tuple[int, Site], list[tuple[int, Tensor]]](list)
        for rank, record in enumerate(records):
            seat, seen = self._setups[rank].facts["seat"], _seen_in(record)
            for site, values in seen.items():
                logits = seen.get(site._replace(point=site.point._replace(tensor=LOGITS)))
                if logits is not None and len(values) == job.tp * len(logits):
                    # Such a router has gathered the tokens of all tensor-parallel ranks.
                    values = values.chunk(job.tp)[seat % job.tp]
                parts[seat, site].append((rank, values))
        seats: list[dict[Site, tuple[int, Tensor]]] = [{} for _ in range(job.tp * job.dp // job.cp)]
        for (seat, site), found in parts.items():
            if job.cp == 1:
                seats[seat][site] = found[0]
            elif site.point.phase == Phase.FORWARD and (whole := self._rejoined(parts, seat, site)) is not None:
                seats[seat][site] = found[0][0], whole
        return seats

    def _rejoined(
        self, parts: Mapping[tuple[int, Site], list[tuple[int, Tensor]]], seat: int, site: Site
    ) -> Tensor | None:
        """From the context-parallel ranks' shares. Only the model's own output has the batch first."""
        tp, axis, (rank, first) = self._job.tp, int(not site.point.module), parts[seat, site][0]
        share, held = first.shape[axis], len(self._setups[rank].tensors["tokens"])
        if held not in (share, share * tp):
            return None
        is_sliced, places, values = share < held, [], []
        for other in range(seat - seat % tp, seat - seat % tp + tp) if is_sliced else (seat,):
            for rank, part in parts[other, site]:
                tokens = self._setups[rank].tensors["tokens"]
                places.append(tokens.chunk(tp)[other % tp] if is_sliced else tokens)
                values.append(part)
        whole = torch.cat(values, axis).index_select(axis, torch.cat(places).argsort())
        return whole.chunk(tp, axis)[seat % tp] if is_sliced else whole


def _split(whole: Tensor, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    runs = whole.split([math.prod(shape) for shape in shapes.values()])
    return {key: run.view(shape) for (key, shape), run in zip(shapes.items(), runs, strict=True)}


def _as_stock(tensors: Mapping[str, Tensor], job: Spec) -> dict[str, Tensor]:
    """MindSpeed-LLM's latent attention holds the same values in other matrices."""
    found = dict(tensors)
    for key in [key for key in found if job.is_latent and key.endswith("self_attention.linear_qkv.weight")]:
        prefix, both = key.removesuffix("linear_qkv.weight"), found.pop(key)
        rows = job.latent["kv_lora_rank"] + job.latent["qk_pos_emb_head_dim"]
        found[f"{prefix}{'linear_q_down_proj' if job.latent['q_lora_rank'] else 'linear_q_proj'}.weight"] = both[:-rows]
        found[f"{prefix}linear_kv_down_proj.weight"] = both[-rows:]
        for name, parts in _PARTS.items():
            if all(f"{prefix}{part}.weight" in found for part in parts):
                by_head = [found.pop(f"{prefix}{part}.weight").unflatten(0, (job.heads, -1)) for part in parts]
                found[f"{prefix}{name}.weight"] = torch.cat(by_head, 1).flatten(0, 1)
    return found
