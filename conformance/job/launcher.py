"""Splits a command into its launcher, its program and the program's arguments."""

import os.path
import re
from collections.abc import Sequence

from conformance.job.catalog import MODELLED
from conformance.job.shell.unresolved import assumed, shown

# Programs that hand their last words on as they are.
HANDS_ON = re.compile(
    r"python[\d.]*|.*\.py|torchrun|deepspeed|msrun|accelerate|mpirun|mpiexec|srun"
    r"|nohup|env|setsid|stdbuf|timeout|numactl|taskset|nice|sudo|nsys|msprof"
)
# Launcher options whose product is the world size: torchrun, torch.distributed.launch, deepspeed and msrun.
_PER_NODE = ("--nproc-per-node", "--num-gpus")
_NODES = ("--nnodes", "--num-nodes")
# The same for mpirun and srun, which count ranks only if they start no other launcher.
_TASKS = ("-np", "-n", "--ntasks")
_TASKS_PER_NODE, _TASK_NODES = "--ntasks-per-node", ("-N", "--nodes")
_LAUNCHERS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed", "msrun")
_SWITCHES = ("--standalone", "--use-env", "--no-python", "-u")


def likely(word: str) -> str:
    guess = assumed(word)
    return shown(word) if guess is None else guess


def count_flags(words: Sequence[str]) -> int:
    return sum(likely(word).partition("=")[0] in MODELLED for word in words)


def is_value(words: Sequence[str], index: int) -> bool:
    before = likely(words[index - 1]).replace("_", "-") if index else ""
    return before.startswith("-") and "=" not in before and before not in _SWITCHES


def arguments_start(words: Sequence[str]) -> int:
    """The index after the program's name."""
    words = [likely(word) for word in words]
    if not words or words[0].startswith("-"):
        return 0
    before = range(next((index for index, word in enumerate(words) if count_flags([word])), len(words)))
    modules = [i for i in before if i and words[i - 1] in ("-m", "--module") and words[i] not in _LAUNCHERS]
    # Otherwise its name has no suffix, and it is the last word that is no option's value.
    bare = [i for i in before if not (is_value(words, i) or words[i].startswith("-"))]
    return 1 + next((i for i in before if words[i].endswith(".py") or i in modules), max(bare, default=0))


def world_factors(launcher: Sequence[str]) -> dict[str, str]:
    options = {}
    for word, following in zip(launcher, [*launcher[1:], ""], strict=False):
        option, equals, value = (word if "=" in word else likely(word)).partition("=")
        options[likely(option).replace("_", "-")] = value if equals else following
    names: Sequence[str] = ()
    if "--worker-num" in options:
        names = ["--worker-num"]
    elif any(name in options for name in (*_PER_NODE, "--nnodes")):
        names = [*_PER_NODE, *_NODES]
    elif {"mpirun", "mpiexec", "srun"} & {os.path.basename(word) for word in options}:
        per_node = _TASKS_PER_NODE in options and [name for name in _TASK_NODES if name in options][:1]
        names = [name for name in _TASKS if name in options][:1] or ([_TASKS_PER_NODE, *per_node] if per_node else [])
    return {name: options[name] for name in names if name in options}
