"""Starts MindSpeed as a launch script does, and writes a probe out as a program that does the same."""

import ast
import dis
import inspect
import os
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from types import CodeType
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore

from conformance.against import load
from conformance.against.trials import scratch

_MODEL = (
    "--num-layers 2 --hidden-size 256 --ffn-hidden-size 256 --num-attention-heads 4 --seq-length 128",
    "--max-position-embeddings 128 --micro-batch-size 1 --tokenizer-type NullTokenizer --vocab-size 127",
)
_START = """\
import torch, mindspeed.megatron_adaptor
from megatron.training import arguments, get_args, initialize
initialize.initialize_megatron()
config = arguments.core_transformer_config_from_args(get_args())
"""


def start(flags: tuple[str, ...]) -> Any:
    """Returns Megatron's config. MindSpeed patches by its flags, once, so a process serves one set of them."""
    os.chdir(scratch())
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    if not dist.is_initialized():
        os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK=os.environ.get("LOCAL_RANK", "0"))
        dist.init_process_group(store=HashStore(), rank=0, world_size=1)
    load(" ".join([*_MODEL, *flags]).split(), adaptor=False)
    # Every set of flags imports the same hundreds of files, and nothing may be written beside them.
    sys.pycache_prefix, sys.dont_write_bytecode = str(scratch() / "bytecode"), False
    import_module("mindspeed.megatron_adaptor")
    names: dict[str, Any] = {}
    # That would run make in Megatron's folder, for data sets that no probe reads.
    with mock.patch("megatron.core.datasets.utils.compile_helpers"):
        exec(_START, names)
    return names["config"]


def reproducer(body: Callable[..., object] | None, flags: Sequence[str], ranks: int, ending: str = "") -> str:
    """The start, then `body` with what it returns named `seen`, and `ending`. It needs nothing of ours."""
    head = f"# CUDA_DEVICE_MAX_CONNECTIONS=1 torchrun --nproc-per-node {ranks} this_file.py \\\n"
    head += " \\\n".join(f"#   {line}" for line in (*_MODEL, " ".join(flags)) if line)
    if body is None:
        return f"{head}\n{_START}"
    helpers = dict.fromkeys(map(inspect.getsource, _helpers(body)))
    return "\n".join([head, _START, *helpers, _statements(body), ending]).rstrip() + "\n"


def _helpers(function: Callable[..., object]) -> Iterator[Callable[..., object]]:
    for name in _globals_used(function.__code__):
        if inspect.isfunction(helper := function.__globals__.get(name)):
            yield from _helpers(helper)
            yield helper


def _globals_used(code: CodeType) -> list[str]:
    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return own + [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _globals_used(inner)]


def _statements(function: Callable[..., object]) -> str:
    source = inspect.getsource(function)
    (definition,) = ast.parse(source).body
    assert isinstance(definition, ast.FunctionDef)
    lines, last = source.splitlines(), definition.body[-1].lineno - 1
    lines[last] = lines[last].replace("return ", "seen = ", 1).replace("seen = seen | ", "seen |= ")
    return textwrap.dedent("\n".join(lines[definition.lineno :])).removesuffix("\nseen = seen")
