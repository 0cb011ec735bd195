"""`mindspeed-verify compare`: finds where two runs that `conformance.record` followed first part."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from conformance.recording import report
from conformance.recording.comparison import Comparison
from conformance.recording.reader import Recording, RecordingError
from conformance.report.files import write_text
from conformance.report.model import CONFORMS, FAILS
from conformance.report.page import write_page
from conformance.report.terminal import printable
from conformance.run.settings import report_path

_STATUS, _NO_VERDICT = {CONFORMS: 0, FAILS: 1}, 2


def main(arguments: Sequence[str]) -> int:
    options = _parse(arguments)
    try:
        runs = Recording(options.a), Recording(options.b)
        document = report.document(runs, Comparison(*runs).run())
    except RecordingError as error:
        document = report.refusal(str(error))
    status = _STATUS.get(document["verdict"], _NO_VERDICT)
    print(*map(printable, _lines(document)), sep="\n", file=sys.stderr if status == _NO_VERDICT else sys.stdout)
    if options.json:
        write_text(options.json, json.dumps(document, allow_nan=False) + "\n")
    if options.html:
        write_page(document, options.html)
    return status


def _lines(document: dict[str, Any]) -> Iterator[str]:
    for name, run in zip("AB", document.get("runs", ()), strict=False):
        yield "{name}: {folder} ({device}, {layout}, to step {steps})".format(name=name, **run)
    yield document["headline"]
    if document["mismatch"]:
        yield f"  {document['mismatch']['message']}"
    yield from (f"note: {note}" for note in document.get("notes", ()))


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="mindspeed-verify compare",
        description="Names the step, rank, module and tensor at which two runs first part by more than rounding.",
        epilog="Exit status: 0 they agree; 1 they part; 2 bad usage, or no verdict.",
        allow_abbrev=False,
    )
    parser.add_argument("a", type=Path, metavar="A", help="a folder of conformance.record")
    parser.add_argument("b", type=Path, metavar="B", help="that of the other run")
    parser.add_argument("--json", type=report_path, metavar="FILE", help="write the report as JSON")
    parser.add_argument("--html", type=report_path, metavar="FILE", help="plot the error by depth and step")
    options = parser.parse_args(arguments)
    if options.json and options.json == options.html:
        parser.error("--json and --html need different files")
    return options
