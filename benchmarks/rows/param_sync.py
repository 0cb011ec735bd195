"""The parameter gathers of Megatron's distributed optimizer, at DP 2 x EP 2."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING
from unittest import mock

from benchmarks.bench import SPEEDUP, Bench, Target, Work, once
from benchmarks.ranks import on_ranks
from benchmarks.results import GATHERED, OURS
from conformance.compare import assert_identical
from conformance.meters import Collectives

if TYPE_CHECKING:
    from conformance.training import Job

_ROUNDS = 7


def measure(bench: Bench) -> None:
    on_ranks(bench, 4, _measure_on_rank)


def _measure_on_rank(bench: Bench) -> None:
    # Only ranks need Megatron, which takes seconds to import.
    from benchmarks import gpt
    from conformance.training import Job, Layout

    jobs, gathered = {}, {}
    for name, options in ((OURS, {"split_param_sync": True}), (gpt.STOCK, {})):
        # Neither the update nor the gathers depend on the batch.
        job = jobs[name] = Job(
            bench.subject, replace(gpt.run_of(bench, options), layout=Layout(ep=2), microbatch_size=1)
        )
        del job.parameter_map
        job.forward_backward(0)
        with Collectives() as collectives:
            job.step()
        gathered[name] = collectives.gathered_bytes
    for ours, stock in zip(jobs[OURS].weight_parts(), jobs[gpt.STOCK].weight_parts(), strict=True):
        assert_identical("a weight after the gathers", ours, stock)

    bench.record("One rank's step", once(GATHERED, gathered), [gpt.STOCK], Target(0.5))
    works = {name: Work(job.step) for name, job in jobs.items()}
    bench.record("The optimizer's step", bench.race(works, _ROUNDS, warm=True, ranks=True), [gpt.STOCK], SPEEDUP)
    with _without_updates(list(jobs.values())):
        readings = bench.race(works, _ROUNDS, warm=True, ranks=True)
    bench.record("The same without Adam", readings, [gpt.STOCK], SPEEDUP)


@contextmanager
def _without_updates(jobs: list["Job"]) -> Iterator[None]:
    """Leaves the gathers, the clipping and the copy of the masters to the weights."""
    with ExitStack() as stack:
        for member in (member for job in jobs for member in job.optimizer.chained_optimizers):
            stack.enter_context(mock.patch.object(member.optimizer, "step"))
        yield
