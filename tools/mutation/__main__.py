"""python -m tools.mutation: scores the tests on a random sample of mutants. A run that is stopped can be resumed."""

import argparse
import json
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock, Timeout

from tools.mutation import journal, report
from tools.mutation.mutants import Mutant, population, shuffled
from tools.mutation.platforms import PLATFORMS
from tools.mutation.reach import Reach
from tools.mutation.servers import Server
from tools.mutation.snapshot import Snapshot
from tools.mutation.trial import KILLED, Result, Trials

_CHECKOUT = Path(__file__).absolute().parents[2]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.mutation", description=__doc__)
    add = parser.add_argument
    add("--folder", type=Path, default=Path("build/mutation"), help="keeps the run; delete it to judge newer code")
    add("--sample", type=int, default=300, metavar="N", help="how many mutants (default: %(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="picks the sample")
    add("--seconds", type=float, default=30, help="the CPU time after which a mutant has survived (default: 30)")
    add("--max-ranks", type=int, default=8, metavar="N", help="trace no test with more ranks")
    add("--platforms", nargs="+", choices=PLATFORMS, default=list(PLATFORMS), help="where tests run (default: all)")
    add("--again", nargs="*", metavar="MUTANT", help="give these survivors, or all, the tests that they have not met")
    add("--tests", default="", metavar="TEXT", help="with --again: only tests with this in their name")
    add("--trace", action="store_true", help="look for tests that were added to the folder's checkout")
    add("--unreached", action="store_true", help="list the statements that no test reaches, and try no mutant")
    options = parser.parse_args()
    if options.sample < 1 or options.seconds <= 0:
        parser.error("--sample and --seconds must be positive")
    if options.tests and options.again is None:
        parser.error("--tests needs --again")
    if "npu" in options.platforms and not find_spec("torch_npu"):
        parser.error("the Ascend code is judged on the emulator, which needs torch-npu: run tox -e mutation")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options.folder = options.folder.absolute()
    options.folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(options.folder / "lock", timeout=0):
            return _run(options)
    except Timeout:
        parser.error(f"another run is using {options.folder}")
    except KeyboardInterrupt:
        return 130


def _run(options: argparse.Namespace) -> int:
    snapshot = Snapshot(options.folder)
    snapshot.take(_CHECKOUT)
    reach = Reach(snapshot, options.folder)
    with ExitStack() as stack:
        servers = {}
        for name in options.platforms:
            search_path = [snapshot.root, *_installed(name, options.folder / name)]
            servers[name] = stack.enter_context(closing(Server(name, search_path)))
            if options.trace or not (options.folder / f"{name}.traced").exists():
                print(f"Tracing the tests for {name}", flush=True)
                reach.trace(name, servers[name], options.max_ranks)
                (options.folder / f"{name}.traced").touch()
        for test in sorted(reach.failing):
            print(f"Left out, since it does not pass: {test.name} ({test.platform})")
        if options.unreached:
            print(*report.unreached_lines(reach.unreached()), sep="\n")
            return 0
        mutants = _population(snapshot, options.folder / "population.json")
        sample = shuffled(mutants, options.seed)[: options.sample]
        attempts = _try(sample, Trials(snapshot, reach, servers), options)
    print("", *report.score_lines(attempts, len(mutants)), sep="\n")
    return 0


def _installed(platform: str, folder: Path) -> list[Path]:
    if not (requirements := PLATFORMS[platform].requirements):
        return []
    if not folder.exists():
        install = ["pip", "install", "--quiet", "--no-deps", "--ignore-requires-python", "--target", str(folder)]
        subprocess.run([sys.executable, "-m", *install, *requirements], check=True)
    return [folder]


def _population(snapshot: Snapshot, kept: Path) -> list[Mutant]:
    if not kept.exists():
        kept.write_text(json.dumps([asdict(mutant) for mutant in population(snapshot.package)]), "utf-8")
    return [Mutant(**fields) for fields in json.loads(kept.read_text("utf-8"))]


def _try(sample: list[Mutant], trials: Trials, options: argparse.Namespace) -> list[Result]:
    """Every attempt on the sample, those of earlier runs included."""
    path = options.folder / "results.jsonl"
    attempts = [Result(**entry) for entry in journal.entries(path)]
    for result in attempts:
        trials.learn(result)
    latest = {result.mutant: result for result in attempts}
    for position, mutant in enumerate(sample, 1):
        if (before := latest.get(mutant.name)) is None:
            result = trials.attempt(mutant, options.seconds)
        elif before.verdict != KILLED and options.again is not None and mutant.name in (options.again or latest):
            result = trials.attempt(mutant, options.seconds, before.passed, options.tests)
        else:
            continue
        journal.append(path, asdict(result))
        attempts.append(result)
        print(f"{position}/{len(sample)} {result.verdict} {mutant.name} ({result.seconds:.0f} s)", flush=True)
    names = {mutant.name for mutant in sample}
    return [result for result in attempts if result.mutant in names]


if __name__ == "__main__":
    sys.exit(main())
