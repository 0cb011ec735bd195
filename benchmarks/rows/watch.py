"""What `conformance.watch(every=100)` adds to a whole Megatron step with all features on."""

import io
from contextlib import redirect_stderr

import conformance
from benchmarks import gpt
from benchmarks.bench import Bench, Target, Work
from conformance.compare import Mismatch
from conformance.live.watcher import Watch
from conformance.training import Job

EVERY = 100
UNWATCHED, CHECKED, BETWEEN, WATCHED = "unwatched", "a step that is checked", "a step between checks", "watched"
_ROUNDS = 7


def measure(bench: Bench) -> None:
    """A hundred steps take minutes, so their mean is worked out from the two kinds of step."""
    gpt.join_world_of_one(bench)
    step = gpt.stepping(Job(bench.subject, gpt.run_of(bench, gpt.ALL))).run
    watches: list[Watch] = []

    def start() -> None:
        watches.append(conformance.watch(EVERY, keep=0))

    def pass_the_first_check() -> None:
        start()
        step()
        if watches[-1].mismatches or not watches[-1].counts["grouped_mlp gradients"].checks:
            raise Mismatch(str(watches[-1]))

    def stop() -> None:
        watches[-1].stop()

    # Each watch prints its table when it ends.
    with redirect_stderr(io.StringIO()):
        pass_the_first_check()
        works = {UNWATCHED: Work(step, stop), CHECKED: Work(step, start), BETWEEN: Work(step, pass_the_first_check)}
        readings = bench.race(works, _ROUNDS, warm=True)
        stop()
    means, checked = {}, {}
    for quantity, samples in readings.items():
        pairs = zip(samples[CHECKED], samples[BETWEEN], strict=True)
        mean = [(check + (EVERY - 1) * between) / EVERY for check, between in pairs]
        means[quantity] = {WATCHED: mean, UNWATCHED: samples[UNWATCHED]}
        checked[quantity] = {WATCHED: samples[CHECKED], UNWATCHED: samples[UNWATCHED]}
    bench.record(f"Mean step at every={EVERY}", means, [UNWATCHED], Target(1.02), ours=WATCHED)
    bench.record("The one step that is checked", checked, [UNWATCHED], ours=WATCHED)
