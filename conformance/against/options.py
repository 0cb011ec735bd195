"""The gate's `--against` and `--megatron`."""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from conformance.against.checkout import resolve
from conformance.against.errors import AgainstError
from conformance.against.trials import SCRATCH_VARIABLE
from conformance.run.settings import JUDGED_VARIABLE, OURS, SAVING_FEATURES, THEIRS, Judged


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--against",
        action="append",
        metavar="PATH",
        help="judge this checkout or install of MindSpeed, on the NPU or its emulator. This runs the code at PATH",
    )
    parser.add_argument(
        "--megatron", metavar="PATH", help="with --against: a checkout of Megatron-LM, which is run too"
    )


def usage_problem(options: argparse.Namespace) -> str | None:
    if not options.against:
        return "--megatron needs --against" if options.megatron is not None else None
    if options.impl != OURS:
        return "--against and --impl exclude each other"
    if not set(options.only or ()) <= set(SAVING_FEATURES):
        return f"--against judges only {', '.join(SAVING_FEATURES)}"
    return "--against starts its own ranks, so run it without torchrun" if "TORCHELASTIC_RUN_ID" in os.environ else None


@contextmanager
def prepared(arguments: Sequence[str], options: argparse.Namespace) -> Iterator[tuple[list[str], dict[str, str]]]:
    """The arguments and the environment for pytest. Raises AgainstError."""
    against = resolve(options.against, options.megatron)
    if against.llm:
        raise AgainstError("The gate judges MindSpeed alone. `mindspeed-verify job --against` judges MindSpeed-LLM.")
    judged = Judged(str(against), str(against.mindspeed.root), against.mindspeed.commit, str(against.megatron.root))
    add_options(ours := argparse.ArgumentParser(allow_abbrev=False))
    words = [*ours.parse_known_args(arguments)[1], "--impl", THEIRS]
    words += ["--device", "npu"] if options.device == "auto" else []
    with tempfile.TemporaryDirectory(prefix="mindspeed-verify-") as scratch:
        own = {SCRATCH_VARIABLE: scratch, JUDGED_VARIABLE: json.dumps(asdict(judged))}
        yield words, {**against.environment(Path(scratch)), **own}
