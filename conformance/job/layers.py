"""Chooses the layers of a small model, and their places in its pipeline."""

import json
import math
from collections import Counter
from dataclasses import replace
from itertools import groupby
from typing import Any

from conformance.job.spec import COUNTED_AS_LAYERS, STAGE_ENDS, Spec

_COUNTED_RECOMPUTE = ("recompute_activation_function_num_layers", "recompute_norm_num_layers")
_PLACING_OPTIONS = ("num_layer_list", "pipeline_num_transformer_layers")
_IN_BF16 = ("num_layers_at_start_in_bf16", "num_layers_at_end_in_bf16")


def shrink_layers(job: Spec, small: Spec) -> Spec:
    """Keeps a layer of each kind, dense or MoE and compressed or not, and one for each stretch of recompute."""
    together = job.options.enable_recompute_layers_per_pp_rank
    span = job.chunk_layers * (job.virtual_stages if together else 1)
    whole = min(job.config.get("recompute_num_layers") or 0, span)
    counts = {name: count for name in _COUNTED_RECOMPUTE if (count := getattr(job.options, name)) is not None}
    ends = sorted({0, whole, span, *(min(whole + count, span) for count in counts.values())})
    all_kinds = zip(job.moe_layers, job.compressed_layers, strict=True)
    kinds = Counter(kind for index, kind in enumerate(all_kinds) if index not in job.options.noops())
    noops = _noop_places(job)
    in_bf16 = {name: min(job.config.get(name, 1), 1) for name in _IN_BF16 if job.config.get("first_last_layers_bf16")}

    chunks, counted_chunks = small.pp * small.virtual_stages, small.virtual_stages if together else 1
    least = max(len(kinds), 2) + len(noops) + sum(in_bf16.values())
    chunk_layers = max(math.ceil((len(ends) - 1) / counted_chunks), math.ceil(least / chunks))
    layers, options, config = _stages(job, small, chunk_layers)

    def mapped(end: int) -> int:
        return chunk_layers * counted_chunks if end >= span else ends.index(end)

    shares = dict.fromkeys(kinds, 1)
    for _ in range(layers - len(noops) - len(kinds)):
        shares[max(kinds, key=lambda kind: kinds[kind] / shares[kind])] += 1
    order = [kind for kind, share in shares.items() for _ in range(share)]
    places = [place % layers for place in noops]
    for place in places:
        order.insert(place, order[min(place, len(order) - 1)])
    moe_layers, compressed = zip(*order, strict=True)

    options |= {name: mapped(whole + count) - mapped(whole) for name, count in counts.items()}
    options["compress_activation"] = "0" if all(compressed) else layer_list(compressed)
    options["noop_layers"] = ",".join(map(str, places)) or None
    if whole:
        is_uniform = job.config.get("recompute_method") == "uniform"
        config["recompute_num_layers"] = min(mapped(whole), chunk_layers) if is_uniform else mapped(whole)
    return replace(
        small,
        layers=layers,
        # Under a list, Megatron stores each layer apart.
        moe_frequency=1 if job.moe_frequency == 1 else list(map(int, moe_layers)),
        config=config | in_bf16,
        options=replace(small.options, **options),
    )


def layer_list(selected: tuple[bool, ...]) -> str:
    """As `--compress-activation` takes it, such as 1-3,5."""
    runs = [[n for n, _ in run] for is_on, run in groupby(enumerate(selected, 1), lambda pair: pair[1]) if is_on]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _noop_places(job: Spec) -> list[int]:
    """The first and the last layer are cases of their own: they meet the embedding and the final norm."""
    noops = job.options.noops()
    ends = [place for place in (0, -1) if place % job.layers in noops]
    return ends or ([1] if noops else [])


def _stages(job: Spec, small: Spec, size: int) -> tuple[int, dict[str, Any], dict[str, Any]]:
    """The count of layers, and the options and config that place them. Most chunks have `size`, unevenness stays."""
    options: dict[str, Any] = dict.fromkeys(_PLACING_OPTIONS)
    config = {name: value for name, value in small.config.items() if name not in (*STAGE_ENDS, *COUNTED_AS_LAYERS)}
    pp, virtual = small.pp, small.virtual_stages
    if pp == 1:
        return size, options, config
    if stages := job.options.stages():
        ends = [*stages[: pp - 1], stages[-1]]
        rows = [[size + (count > min(map(min, stages))) if count else 0 for count in row[-virtual:]] for row in ends]
        if len({count for row in rows for count in row}) == 1:
            rows[0][-1] += 1
        rows[-1][-1] += sum(row.count(0) for row in rows) * size
        if job.options.num_layer_list:
            options["num_layer_list"] = ",".join(str(count) for (count,) in rows)
        else:
            options["pipeline_num_transformer_layers"] = json.dumps(rows, separators=(",", ":"))
        return sum(map(sum, rows)), options, config
    if counted := [name for name in COUNTED_AS_LAYERS if name in job.config]:
        return pp * virtual * (size + 1) - len(counted), options, config | dict.fromkeys(counted, True)
    # Megatron wants a stage that is left to share out the rest.
    given = [name for name in STAGE_ENDS if name in job.config][: pp - 1]
    others = pp - len(given)
    layers = virtual * (len(given) * size + others * (size + bool(given)))
    return layers, options, config | dict.fromkeys(given, virtual * size)
