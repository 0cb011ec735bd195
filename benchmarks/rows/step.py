"""A whole Megatron step on one rank, against stock."""

from dataclasses import replace
from functools import partial

from benchmarks import gpt, machine
from benchmarks.bench import NO_TARGET, Bench, Target, Work, only

_PLAIN, _ALL, _HELPED = "Without compression", "All features", "All features, a spare core"
_ROUNDS = 5


def measure(bench: Bench) -> None:
    works, peaks = gpt.warm_jobs(bench, {_PLAIN: gpt.WITHOUT_COMPRESSION, _ALL: gpt.ALL})
    try:
        readings = bench.race(_with_spare_core(bench, works), _ROUNDS, warm=True)
    finally:
        if bench.device.type == "cpu":
            machine.confine_to(bench.cores[: bench.threads])
    for name, time, memory in ((_PLAIN, Target(1.0), NO_TARGET), (_ALL, Target(1.5), Target(0.8))):
        bench.record(name, only(readings, name, gpt.STOCK), [gpt.STOCK], time, ours=name)
        bench.record(name, only(peaks, name, gpt.STOCK), [gpt.STOCK], memory, ours=name)
    if any(_HELPED in samples for samples in readings.values()):
        bench.record(_HELPED, only(readings, _HELPED, gpt.STOCK), [gpt.STOCK], ours=_HELPED)


def _with_spare_core(bench: Bench, works: dict[str, Work]) -> dict[str, Work]:
    """torch keeps its number of threads, so only the codec's worker can use the spare core."""
    if bench.device.type != "cpu":
        return works
    if len(bench.cores) == bench.threads:
        bench.note("There was no spare core to hide compression on.")
        return works
    usual, one_more = (partial(machine.confine_to, bench.cores[: bench.threads + spare]) for spare in (0, 1))
    return {name: replace(work, prepare=usual) for name, work in works.items()} | {
        _HELPED: replace(works[_ALL], prepare=one_more)
    }
