"""A state machine over ranks: whatever a run does, in any order, it stays bit-identical to stock Megatron."""

from dataclasses import replace
from itertools import count

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from conformance.compare import assert_identical
from conformance.contract import contract
from conformance.contracts.master_weights import checkpoints
from conformance.contracts.master_weights.bench import (
    COMPRESS,
    NO_GLOO,
    REUSE,
    SWAP,
    Bench,
    Param,
    Setup,
    assert_same_state,
)
from conformance.search import search_machine

CHUNKS = ((Param(1100), Param(777, "expert"), Param(50, "frozen"), Param(601)),)
TOGGLES = {"reuse": REUSE, "compress": COMPRESS, "no gloo": NO_GLOO, "swap": SWAP}


class Pair:
    """One rank's two runs. Each loads what the other saved."""

    def start(self, subject, setup):
        self.subject, self.ours, self.stock = subject, Bench(subject, setup), Bench(subject, setup.stock())
        self.step(0)

    def step(self, batch):
        self.ours.train(batch), self.stock.train(batch)

    def skip(self, batch):
        self.ours.overflow(batch), self.stock.overflow(batch)

    def evaluate(self, batch):
        with torch.no_grad():
            assert_identical("loss", self.ours.loss(batch), self.stock.loss(batch))

    def save(self, folder, form):
        folder.mkdir(exist_ok=True)
        checkpoints.save(self.ours, folder / "ours", form)
        checkpoints.save(self.stock, folder / "stock", form)

    def load(self, folder, form, model_first):
        checkpoints.load(self.ours, folder / "stock", form, model_first=model_first)
        checkpoints.load(self.stock, folder / "ours", form, model_first=model_first)

    def reload_weights(self):
        for bench in (self.ours, self.stock):
            bench.finish_gather()
            for param in bench.params:
                param.data[::3] = 0
            bench.optimizer.reload_model_params()

    def restart(self, options, folder):
        self.save(folder, checkpoints.FILES)
        setup = replace(self.ours.setup, options=options)
        self.ours, self.stock = Bench(self.subject, setup), Bench(self.subject, setup.stock())
        self.load(folder, checkpoints.FILES, model_first=True)


_pair = Pair()


def act(subject, action, *arguments):
    """Returns both states, so that a mismatch is raised outside the ranks and shrinking can reuse them."""
    getattr(_pair, action)(*((subject, *arguments) if action == "start" else arguments))
    return _pair.ours.snapshot(), _pair.stock.snapshot()


def forget(subject):
    vars(_pair).clear()


class Run(RuleBasedStateMachine):
    def __init__(self, ranks, folders):
        super().__init__()
        self.ranks, self.folders, self.batches, self.saved = ranks, folders, count(1), []

    def act(self, action, *arguments):
        for rank, states in enumerate(self.ranks.run(act, action, *arguments)):
            assert_same_state(f"rank {rank} after {action}", *states)

    def options(self):
        return {name: value for toggle in self.toggles for name, value in TOGGLES[toggle].items()}

    @initialize(distributed=st.sampled_from((True, False)), overlap=st.booleans())
    def start(self, distributed, overlap):
        self.toggles = {"reuse", "compress"}
        self.act("start", Setup(CHUNKS, self.options(), distributed, bucket_size=600, overlap_gather=overlap))

    @rule(action=st.sampled_from(("step", "skip", "evaluate")))
    def run_a_batch(self, action):
        self.act(action, next(self.batches))

    @rule()
    def reload_weights(self):
        self.act("reload_weights")

    @rule(form=st.sampled_from((checkpoints.FILES,) * 3 + checkpoints.SHARDED[:2]))
    def save(self, form):
        self.saved.append((next(self.folders), form))
        self.act("save", *self.saved[-1])

    @precondition(lambda self: self.saved)
    @rule(age=st.integers(0, 2), model_first=st.booleans())
    def load(self, age, model_first):
        self.act("load", *self.saved[-1 - age % len(self.saved)], model_first)

    @rule(toggle=st.sampled_from(sorted(TOGGLES)))
    def toggle(self, toggle):
        self.toggles ^= {toggle}
        self.act("restart", self.options(), next(self.folders))

    def teardown(self):
        self.ranks.run(forget)


def numbered_folders(parent):
    return (parent / str(number) for number in count())


@contract(("master-weights", "compression"), depth="default")
@pytest.mark.parametrize(
    "ranks",
    [
        pytest.param(size, id=f"{size}ranks", marks=[pytest.mark.ranks(size), pytest.mark.depth(depth)])
        for size, depth in ((2, "default"), (1, "deep"), (4, "deep"))
    ],
    indirect=True,
)
def test_any_order_of_events_matches_stock(subject, ranks, tmp_path):
    folders = numbered_folders(tmp_path)
    search_machine(subject, lambda: Run(ranks, folders), examples=4, steps=10)


@contract(("master-weights", "compression"), ranks=2)
def test_every_event_in_one_run(ranks, tmp_path):
    run = Run(ranks, numbered_folders(tmp_path))
    run.start(distributed=True, overlap=True)
    run.run_a_batch("skip")
    run.save(checkpoints.FILES)
    run.run_a_batch("step")
    run.run_a_batch("evaluate")
    run.reload_weights()
    run.run_a_batch("step")
    run.load(age=0, model_first=False)
    run.run_a_batch("step")
    run.toggle("reuse")
    run.run_a_batch("step")
    run.teardown()
