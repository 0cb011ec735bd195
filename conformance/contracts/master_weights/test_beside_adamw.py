"""`MasterAdamW` does what `torch.optim.AdamW` does, whatever is done to it and in any order."""

import random

import pytest
import torch

from conformance.compare import Mismatch
from conformance.contract import contract
from conformance.contracts.master_weights.adamw_checkpoints import DAMAGES, BesideAdamW
from conformance.contracts.master_weights.adamw_training import ALL, SETTINGS, Setup
from conformance.search import search_machine

NAMES = ("master-weights", "MasterAdamW")
STEP, SAVE = ("step",), ("save",)
# A short search may never draw a rule, or never follow it by the step that shows its fault. So each has a scene.
OPENING = [("step", (0, 1, 2)), SAVE, ("freeze_or_thaw", 1), STEP, ("load", 1), STEP]
SCENES = [
    *([("set", number % 2, name, 3), STEP] for number, name in enumerate(SETTINGS)),
    [*(("set", 1, name, 4, True) for name in SETTINGS), STEP, ("set", 1, "betas", 1), ("set", 1, "lr", 1), STEP],
    [
        ("set", 0, "lr", 2),
        ("set", 1, "weight_decay", 2),
        STEP,
        ("set", 0, "lr", 1),
        ("set", 1, "weight_decay", 0),
        STEP,
    ],
    [("schedule", "one cycle"), STEP, SAVE, ("schedule", "exponential"), ("load", 0, "a new optimizer"), STEP],
    [("step", (1, 3)), ("step", ()), ("step", (0, 2), "zero"), ("step", ALL, "new", 8.0, "closure")],
    [
        ("step", ALL, "refilled"),
        ("step", ALL, "left"),
        ("zero_grad", False),
        ("step", ALL, "left"),
        ("zero_grad", True),
    ],
    [("step", ALL, "main_grad"), ("step", ALL, "refilled main_grad"), ("step", (0, 3), "main_grad"), STEP],
    [("step", ALL, "new", 2**-10, "with hooks"), ("step", ALL, "new", 1.0, "under no_grad")],
    [STEP, ("freeze_or_thaw", 2), ("step", ALL, "left"), STEP, SAVE, ("load", 0), ("freeze_or_thaw", 2), STEP],
    [("move_weights",), STEP, ("move_state",), STEP],
    [("reload_weights", 0), STEP, ("step", (0, 1)), ("reload_weights", 2), SAVE, STEP],
    [("write", 0), ("write", 1), ("write", 3), STEP, ("forget", 2), STEP, ("fail_in_closure",)],
    [SAVE, ("add_group", True), STEP, ("load", 0), STEP, SAVE],
    [("copy_whole",), STEP, ("train_another",), STEP],
    [("step", (0, 3)), ("save", True), STEP, ("load", 0, "itself", True), STEP, ("load", 0), STEP],
    [("step", (1, 2)), SAVE, ("load", 0, "a new model"), ("set", 0, "lr", 0), STEP, SAVE],
    [SAVE, ("load", 0), STEP, ("load_torchs", torch.float32), STEP, ("load_torchs", torch.bfloat16), STEP],
    [*(("load_damaged", damage) for damage in DAMAGES), STEP],
]
SETUPS = {
    "plain": Setup(),
    "everything": Setup(compress_state=True, mixed=True, options=("amsgrad", "maximize"), named=True, tensor_lr=True),
}


def tour(subject, package, setup):
    """Every scene once, in an order that follows the seed. The emulator is slow, and gets a third of them."""
    count = len(SCENES) // 3 if subject.emulated and subject.depth != "deep" else len(SCENES)
    scenes = random.Random(subject.seed).sample(SCENES, count)
    machine, done = BesideAdamW(subject, package), []
    for name, *arguments in [("start", setup), *OPENING, *(event for scene in scenes for event in scene), SAVE]:
        done.append(f"{name}({', '.join(map(repr, arguments))})")
        try:
            getattr(machine, name)(*arguments)
            machine.agree()
            machine.state_dicts_stay_as_they_were()
        except Exception as failure:
            raise Mismatch(f"{failure} (after {', '.join(done[-6:])})") from failure


@contract(*NAMES)
@pytest.mark.parametrize("setup", SETUPS)
def test_every_event_in_one_run(subject, setup):
    tour(subject, subject.impl, SETUPS[setup])


@contract(*NAMES)
def test_events_in_any_order(subject):
    search_machine(subject, lambda: BesideAdamW(subject, subject.impl), examples=12, steps=25)
