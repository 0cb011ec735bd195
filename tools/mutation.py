"""Runs cosmic-ray on a random sample of mutants. The same command on the same code resumes a run that was stopped."""

import argparse
import ast
import hashlib
import os
import random
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from cosmic_ray.commands import init
from cosmic_ray.modules import find_modules
from cosmic_ray.mutating import mutate_and_test
from cosmic_ray.work_db import use_db
from filelock import FileLock

_CHECKOUT = Path(__file__).absolute().parents[1]
_FOLDER = _CHECKOUT / "build" / "mutation"


def main() -> int:
    parser = argparse.ArgumentParser(prog="tox -e mutation --", description=__doc__)
    add = parser.add_argument
    add("--module", type=Path, default=Path("mindspeed_npu"), help="the file or folder to mutate (%(default)s)")
    add("--tests", default="conformance/contracts", help="pytest's arguments (%(default)s)")
    add("--sample", type=int, default=300, metavar="N", help="how many mutants (%(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="picks the sample (%(default)s)")
    options = parser.parse_args()
    module = options.module.resolve()
    if not (module.exists() and module.is_relative_to(_CHECKOUT.resolve())):
        parser.error(f"--module must be a file or folder of this checkout, not {options.module}")
    if options.sample < 1:
        parser.error("--sample must be positive")
    _FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(_FOLDER / "lock", timeout=0):
        code = _enter_copy()
        name = hashlib.sha256(code + repr(options).encode()).hexdigest()[:16]
        session = _FOLDER / f"{name}.sqlite"
        command = [sys.executable, "-m", "pytest", "-x", "-q", *shlex.split(options.tests)]
        started = time.monotonic()
        if subprocess.run(command).returncode:
            sys.exit("The tests must pass without a mutant.")
        # A timeout counts as a kill, so it has to be far beyond a slow pass.
        timeout = 5 * (time.monotonic() - started) + 120
        with use_db(session) as database:
            if not database.num_work_items:
                mutants = _mutants(module.relative_to(_CHECKOUT.resolve()))
                random.Random(options.seed).shuffle(mutants)
                database.add_work_items(mutants[: options.sample])
            for mutant in database.pending_work_items:
                result = mutate_and_test(mutant.mutations, shlex.join(command), timeout)
                database.set_result(mutant.job_id, result)
                print(f"{database.num_results}/{database.num_work_items}", flush=True)
    return subprocess.run(["cr-report", "--surviving-only", "--show-diff", session]).returncode


def _enter_copy() -> bytes:
    """cosmic-ray edits files in place, so it gets a copy of the checkout. Returns the copy's digest."""
    copy, digest = _FOLDER / "checkout", hashlib.sha256()
    shutil.rmtree(copy, ignore_errors=True)
    listed = subprocess.check_output(["git", "ls-files", "-coz", "--exclude-standard"], cwd=_CHECKOUT, text=True)
    for name in sorted(listed.split("\0")):
        if (_CHECKOUT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(_CHECKOUT / name, copy / name)
            digest.update(name.encode() + (copy / name).read_bytes())
    os.chdir(copy)
    # Ahead of the installed checkout, in ranks too. Bytecode could hide a mutant of the same size and second.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(copy), os.environ.get("PYTHONPATH")]))
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    return digest.digest()


def _mutants(module: Path) -> list[Any]:
    """In a fixed order, and without those in annotations: each `X | None` would add eleven easy kills."""
    mutants = []
    for path in sorted(find_modules([module])):
        nodes = ast.walk(ast.parse(path.read_bytes()))
        hints = [hint for node in nodes if (hint := getattr(node, "annotation", getattr(node, "returns", None)))]
        spans = [((hint.lineno, hint.col_offset), (hint.end_lineno, hint.end_col_offset)) for hint in hints]
        with use_db(":memory:") as database:
            init([path], database, {})
            for mutant in database.work_items:
                if not any(start <= mutant.mutations[0].start_pos < end for start, end in spans):
                    mutants.append(mutant)
    return sorted(mutants, key=lambda mutant: repr(mutant.mutations))


if __name__ == "__main__":
    sys.exit(main())
