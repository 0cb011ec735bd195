"""What each feature alone does to the whole step."""

from benchmarks import gpt
from benchmarks.bench import Bench, only

_ROUNDS = 5


def measure(bench: Bench) -> None:
    works, peaks = gpt.warm_jobs(bench, gpt.FEATURES)
    readings = bench.race(works, _ROUNDS, warm=True) | peaks
    for name in gpt.FEATURES:
        bench.record(name, only(readings, name, gpt.STOCK), [gpt.STOCK], ours=name)
    bench.note("One rank gathers nothing, so parameter sync has no share.")
