"""Whether replicas hold the same bits, and whether `sync_params` left each rank's own shard alone.

No collective is used: ranks may watch at different rates, or not at all, and a collective would then hang or meet one
of the run's. Each rank leaves fingerprints in its process group's key-value store, and compares them with the next
rank's once those are there. If every pair around that ring agrees, all do.
"""

import os
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from conformance.live import names, sampling
from conformance.live.case import Case
from conformance.live.inspector import Inspector, Sample, can_read
from conformance.live.verdict import Verdict
from conformance.run.subject import Subject
from mindspeed_npu.observers import Call

_VALUES, _FEWEST_BLOCKS = 32, 4
# A sum widens its input to 64 bits first.
_LARGEST_BLOCK = 1 << 22
_LAST_WAIT_SECONDS, _POLL_SECONDS = 1.0, 0.01
_REPLAYED_RANKS, _REPLAYED_SHARD = 4, 1 << 20
_PARTS = ("checksums", "values")
UNANSWERED = "the next rank did not check at the same point"
UNNUMBERED = "this backend does not number its collectives, so ranks cannot tell that they are at the same point"
ALIKE = "models of one shape, which ranks could take for each other"

Prints = dict[str, Tensor]


def fingerprints(tensors: Mapping[str, Tensor]) -> Prints:
    """Sums of each tensor's bit patterns, which any one changed element changes, and a few values to show."""
    prints = {}
    for name, tensor in tensors.items():
        if type(tensor.data) is Tensor and tensor.numel():
            words = sampling.as_integers(tensor).reshape(-1)
            blocks = words.split(min(-(-len(words) // _FEWEST_BLOCKS), _LARGEST_BLOCK))
            prints[f"{name}/checksums"] = torch.stack([block.sum(dtype=torch.int64) for block in blocks]).cpu()
            values = words[:: -(-len(words) // _VALUES)].clone(memory_format=torch.contiguous_format)
            prints[f"{name}/values"] = values.cpu().view(tensor.dtype)
    return prints


@dataclass
class _Question:
    row: str
    sample: Sample
    prints: Prints
    store: Any
    key: str


class Replicas:
    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self._open: dict[tuple[int, str], _Question] = {}
        self._posted: defaultdict[tuple[int, str], deque[str]] = defaultdict(deque)
        self._torch_models: list[weakref.ref[DistributedDataParallel]] | None = None

    def samplers(self) -> dict[str, Callable[[Call], object]]:
        return {"replicas": self._on_replicas, "sync_params": self._on_sync}

    def _is_due(self, row: str, number: int) -> bool:
        self._inspector.counts[row].calls += 1
        return number % self._inspector.schedule.every == 0

    def _on_replicas(self, call: Call) -> None:
        def post() -> None:
            self._post(row, "replicas", {}, arguments["tensors"](), group, arguments["series"], arguments["number"])

        arguments, row, group = call.arguments, f"{call.arguments['kind']} replicas", call.arguments["group"]
        if self._is_due(row, arguments["number"]):
            self._inspector.guarded(row, post)()

    def _on_sync(self, call: Call) -> None:
        row, inspector = "sync_params", self._inspector
        kind, group, number = (call.arguments[name] for name in ("kind", "group", "number"))
        self.compare()
        if not self._is_due(row, number):
            return
        buckets = {f"{kind}[{index}]": bucket for index, bucket in enumerate(call.arguments["buckets"]) if len(bucket)}
        settings = {"kind": kind, "ranks": group.size(), "lengths": [len(bucket) for bucket in buckets.values()]}

        def own_shards() -> Prints:
            return fingerprints({name: bucket.chunk(group.size())[group.rank()] for name, bucket in buckets.items()})

        def before() -> None:
            sent = own_shards()

            def after(_: None) -> None:
                sample = inspector.sample(row, {**settings, "other": "the shard that it sent"}, device, str)
                if _narrow(sample, own_shards(), sent):
                    inspector.submit(row, sample, judge)
                self._post(row, row, settings, buckets, group, f"sync of {kind}", number)

            call.after(inspector.guarded(row, after))

        if buckets and can_read(device := next(iter(buckets.values())).device):
            inspector.guarded(row, before)()

    def on_torch_step(self) -> None:
        """torch's DistributedDataParallel calls nothing of ours, so its models are looked for, once."""
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return
        if self._torch_models is None:
            self._torch_models = [weakref.ref(model) for model in names.instances(DistributedDataParallel)]
        for model in (reference() for reference in self._torch_models):
            if model is not None and self._is_due("dense replicas", self._inspector.schedule.step - 1):
                self._inspector.guarded("dense replicas", self._post_torch_model)(model)

    def _post_torch_model(self, model: DistributedDataParallel) -> None:
        group: Any = model.process_group
        if group.size() == 1:
            return
        try:
            # A backend may give the same number every time.
            number = f"{self._inspector.schedule.step}.{group._get_sequence_number_for_group()}"
        except RuntimeError:
            self._inspector.pass_over("dense replicas", UNNUMBERED)
            return
        ignored = model.parameters_to_ignore
        params = {name: param for name, param in model.module.named_parameters() if name not in ignored}
        shapes = [_shapes(other) for reference in self._torch_models or () if (other := reference()) is not None]
        if shapes.count(_shapes(model)) == 1:
            self._post("dense replicas", "replicas", {}, params, group, _shapes(model), number)
        else:
            self._inspector.pass_over("dense replicas", ALIKE)

    def _post(
        self,
        row: str,
        operator: str,
        settings: dict[str, Any],
        tensors: Mapping[str, Tensor],
        group: Any,
        series: str,
        number: int | str,
    ) -> None:
        self.compare()
        if not tensors or not can_read(device := next(iter(tensors.values())).device):
            return
        ranks, store = dist.get_process_group_ranks(group), dist.distributed_c10d._get_process_group_store(group)
        own, following = ranks[group.rank()], ranks[(group.rank() + 1) % len(ranks)]
        # A launcher's store outlives the workers that it restarts.
        prefix = f"conformance.watch/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{series}/{number}"
        prints, channel = fingerprints(tensors), (id(group), series)
        store.set(f"{prefix}/{own}", save(prints))  # type: ignore[arg-type]
        self._posted[channel].append(f"{prefix}/{own}")
        # A slower rank may still want the one before.
        if len(self._posted[channel]) > 2:
            store.delete_key(self._posted[channel].popleft())
        if channel in self._open:
            self._inspector.pass_over(row, UNANSWERED)
        sample = self._inspector.sample(operator, {**settings, "other": f"rank {following}"}, device, str)
        self._open[channel] = _Question(row, sample, prints, store, f"{prefix}/{following}")
        self.compare()

    def compare(self) -> None:
        """Compares with the fingerprints that have arrived, and waits for none."""
        for channel, question in list(self._open.items()):
            self._inspector.guarded(question.row, self._compare)(channel)

    def _compare(self, channel: tuple[int, str]) -> None:
        question = self._open.pop(channel)
        # Unlike get(), this does not wait for a key that is absent or has been deleted.
        theirs = question.store.compare_set(question.key, "?", "?")
        if theirs == b"?":
            self._open[channel] = question
        else:
            _narrow(question.sample, question.prints, load(theirs))
            self._inspector.submit(question.row, question.sample, judge)

    def finish(self) -> None:
        """The last step's fingerprints may be a moment away."""
        deadline = time.monotonic() + _LAST_WAIT_SECONDS
        self.compare()
        while self._open and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self.compare()
        while self._open:
            self._inspector.pass_over(self._open.popitem()[1].row, UNANSWERED)


def _shapes(model: DistributedDataParallel) -> str:
    sizes = [param.numel() for param in model.module.parameters()]
    return f"{type(model.module).__name__} of {len(sizes)} parameters and {sum(sizes)} elements"


def _narrow(sample: Sample, own: Prints, other: Prints) -> bool:
    """Puts the first tensor that differs, or else the first of all, in the sample. Returns whether any differs."""
    shared = [key for key in own if key in other]
    unequal = [key for key in shared if not torch.equal(*(sampling.as_integers(side[key]) for side in (own, other)))]
    differing = list(dict.fromkeys(key.rpartition("/")[0] for key in unequal))
    for name in differing[:1] or [key.rpartition("/")[0] for key in shared[:1]]:
        sample.case.origin["module"] = f"{name} and {len(differing) - 1} more" if len(differing) > 1 else name
        for part in _PARTS:
            sample.case.tensors |= {part: own[f"{name}/{part}"], f"other.{part}": other[f"{name}/{part}"]}
    return bool(differing)


def judge(case: Case, verdict: Verdict) -> None:
    for part in reversed(_PARTS) if case.tensors else ():
        name = f"{part} against those of {case.settings['other']}"
        verdict.identical(name, case.tensors[part], case.tensors[f"other.{part}"])


def replayed_ranks(case: Case) -> int:
    return min(int(case.settings["ranks"]), _REPLAYED_RANKS)


def _shards(case: Case) -> list[int]:
    return [min(length // case.settings["ranks"], _REPLAYED_SHARD) for length in case.settings["lengths"]]


def nbytes(case: Case) -> int:
    """Every rank holds every bucket whole."""
    return sum(_shards(case)) * replayed_ranks(case) ** 2 * case.tensors["values"].itemsize


def inputs(case: Case) -> dict[str, Tensor]:
    """Each bucket as it must end, [ranks, shard]. Its values repeat the sample, changed so that all shards differ."""
    values, ranks = case.tensors["values"], replayed_ranks(case)
    buckets = {}
    for index, shard in enumerate(_shards(case)):
        words = sampling.as_integers(values)[torch.arange(shard) % len(values)]
        buckets[f"bucket {index}"] = torch.stack([words ^ rank for rank in range(ranks)]).view(values.dtype)
    return buckets


def replay(subject: Subject, case: Case, given: dict[str, Tensor], verdict: Verdict) -> None:
    rank, world, buckets = dist.get_rank(), dist.group.WORLD, []
    for whole in given.values():
        stale = ~sampling.as_integers(whole)
        stale[rank] = ~stale[rank]
        buckets.append(subject.place(stale.view(whole.dtype).flatten()))
    dense, expert = (buckets, []) if case.settings["kind"] == "dense" else ([], buckets)
    subject.impl.sync_params(dense, expert, dense_group=world, expert_group=world)
    for (name, whole), bucket in zip(given.items(), buckets, strict=True):
        verdict.identical(f"{name} on rank {rank}", bucket, whole.flatten())
