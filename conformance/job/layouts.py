"""Chooses small layouts that between them hold every pair of the job's parallel axes."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, product

from conformance.job.spec import Spec

Axes = tuple[str, ...]


def axes_of(job: Spec) -> dict[str, int]:
    """The axes in use. Expert TP is an axis of its own only where it differs from TP."""
    sizes = {"TP": job.tp, "PP": job.pp, "CP": job.cp, "DP": job.dp // job.cp, "EP": job.ep, "expert DP": job.expert_dp}
    if job.expert_tp != job.tp:
        sizes["expert TP"] = job.expert_tp
    return {axis: size for axis, size in sizes.items() if size > 1}


def name_of(job: Spec) -> str:
    return ", ".join(f"{axis} {size}" for axis, size in axes_of(job).items()) or "one rank"


def choose_layouts(job: Spec, most_ranks: int) -> tuple[list[Spec], list[Axes]]:
    """Copies of `job` with other parallel sizes, and the axes and pairs of them that `most_ranks` cannot hold."""
    if job.world_size <= most_ranks:
        return [job], []
    missing, candidates, chosen = _groupings(job), list(_candidates(job, most_ranks)), list[Spec]()

    def merit(layout: Spec) -> tuple[int, int, int]:
        strangers = axes_of(layout).keys() - axes_of(job).keys()
        return len(missing & _groupings(layout)), -len(strangers), -layout.world_size

    while (best := max(candidates, key=merit)) and (merit(best)[0] or not chosen):
        chosen.append(best)
        missing -= _groupings(best)
    # A pair says nothing new if one of its axes is missing altogether.
    return chosen, sorted(axes for axes in missing if len(axes) == 1 or not any((a,) in missing for a in axes))


def _groupings(job: Spec) -> set[Axes]:
    axes = sorted(axes_of(job))
    return {*combinations(axes, 1), *combinations(axes, 2)}


def _candidates(job: Spec, most_ranks: int) -> Iterator[Spec]:
    def sizes(full: int, *small: int) -> tuple[int, ...]:
        return (1, *small) if full > 1 else (1,)

    worlds = [world for world in (1, 2, 4, 8) if world <= most_ranks]
    # A ring of groups that trade tokens for heads needs two of each.
    cps = sizes(job.cp, 4 if job.is_hybrid_cp else 2)
    for world, tp, pp, cp, ep in product(worlds, sizes(job.tp, 2, 4), sizes(job.pp, 2), cps, sizes(job.ep, 2, 4)):
        for expert_tp in (tp,) if job.expert_tp == job.tp else sizes(job.expert_tp, 2, 4):
            if world % (tp * pp * cp) == 0 and world % (expert_tp * ep * pp) == 0:
                yield replace(job, world_size=world, tp=tp, pp=pp, cp=cp, ep=ep, expert_tp=expert_tp)
