"""The page of each kind of report, read back as a browser would parse it."""

import json
import math
from dataclasses import asdict
from html.parser import HTMLParser

import pytest

from conformance.against.finding import Finding
from conformance.faults import report as faults_report
from conformance.faults.catalog import FAULTS
from conformance.faults.scoring import MISSED, NOT_RUN, Outcome, Terms
from conformance.job import report as job
from conformance.report import chart
from conformance.report.files import as_document
from conformance.report.model import ContractResult, Report
from conformance.report.page import write_page
from conformance.run.devices import Device
from conformance.run.evidence import Evidence, Saving
from conformance.run.settings import Settings

MARKUP = """<img src=x onerror="1"> </pre> & {{ 7 * 7 }} 'é' 专家"""
TRACEBACK = """x.py:1: in check
    raise Mismatch(f"it is {value}")
E   conformance.ranks.pool.RankFailure: --- rank 1
E   conformance.compare.Mismatch: it is 3
"""


class Page(HTMLParser):
    def __init__(self, document, folder):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        write_page(json.loads(json.dumps(document)), folder / "page.html")
        self.feed((folder / "page.html").read_text("utf-8"))
        self.text = " ".join(" ".join(self.texts).split()).partition("mindspeed-verify")[2]

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= set(attributes)

    def handle_data(self, data):
        self.texts.append(data)

    def has_in_order(self, *texts):
        rest = self.text
        for text in texts:
            assert text in rest, rest
            rest = rest.partition(text)[2]

    def is_inert(self):
        links = [value for name, value in self.attributes if name in ("src", "href") and not value.startswith("#")]
        return not links and self.tags.isdisjoint({"img", "script", "link", "iframe"})


def contract(name, features, verdict="conforms", ranks=1, message=None, replay=None, **evidence):
    return ContractResult(name, features, [], ranks, verdict, 0.1, Evidence(cases=3, **evidence), message, replay)


def test_a_finding_reads_the_same_in_the_terminal_and_on_the_page(tmp_path):
    finding = Finding("a bias is lost", "norm-linear", "--add-qkv-bias", "1.0", MARKUP, "layer(x)", place="rank 1")
    document = as_document(Report(Settings(), [contract("a", ["experts"])], 1.0))
    page = Page({**document, "findings": [asdict(finding)]}, tmp_path)
    parts = ("a bias is lost", "--add-qkv-bias", "rank 1", "1.0", MARKUP, "none known", "layer(x)")
    page.has_in_order(*parts)
    assert page.is_inert()
    assert all(part in finding.describe() for part in parts)


def test_the_gates_page(tmp_path):
    losses = {"ours": [4.0, 3.5], "stock": [4.0, 3.25]}
    contracts = [
        contract("codec", ["compression"], savings=[Saving("compression", "codec bytes", 4000, 3000)]),
        contract("wide", ["compression"], "not run", message=f"needs {MARKUP}"),
        contract("both", ["compression", "experts"], ranks=4, worst_share_of_bound=0.5, losses=losses),
        contract(MARKUP, ["experts"], "fails", 1, MARKUP, f"again {MARKUP}", worst_share_of_bound=7.0),
        contract("differs", ["param-sync"], "fails", 4, TRACEBACK, "again", smallest_case=MARKUP),
    ]
    settings = Settings(device=Device("npu", True, "a3"))
    page = Page(as_document(Report(settings, contracts, 1.0, "the run was interrupted")), tmp_path)
    page.has_in_order(
        "DOES NOT CONFORM on npu (emulated)",
        "chip a3",
        "No Ascend hardware",
        "the run was interrupted",
        "1 of 5 contracts were not judged",
        "1 rank 4 ranks compression conforms 1 of 2 conforms 1 of 1",
        "compression identical bits experts 7.000",
        "param-sync fails for another reason",
        "features together 0.500",
        "codec bytes 4,000 3,000 25.0%",
        "The largest gap is 0.25",
        f"Failures {MARKUP} What went wrong {MARKUP} Replay again {MARKUP}",
        f"differs Smallest case {MARKUP} What went wrong it is 3 Replay again Traceback x.py:1",
        f"needs {MARKUP}",
    )
    assert page.is_inert()


def test_a_run_without_contracts_has_a_page(tmp_path):
    Page(as_document(Report(Settings(), [], 0.0)), tmp_path).has_in_order("No verdict", "Contracts 0")


def test_a_jobs_page(tmp_path):
    mismatch = job.Difference(MARKUP, 2, 1, "decoder.layers.0", "output")
    layouts = [
        job.LayoutResult("TP 2", 2, ["experts"], [job.Shrunk("layers", "32", "4")], "conforms", 0.25),
        job.LayoutResult("DP 2", 2, ["experts"], [], "fails", losses={"job": [4.0, None]}, mismatch=mismatch),
        job.LayoutResult("PP 2", 2, [], [], message=MARKUP),
    ]
    flags = job.FlagList(["--bf16"], ["--lr"], [job.Unmodelled(f"--{MARKUP}", True, "it is unknown", "--swiglu")])
    savings = [job.Saving("experts", "activations", "TP 2", 200, 300, -(2**30))]
    report = job.JobReport(Device(), 0, 256, ["experts"], flags, layouts, [MARKUP], [], [MARKUP], "again", savings)
    page = Page(report.as_document(), tmp_path)
    page.has_in_order(
        "DOES NOT CONFORM on cpu",
        f"Not checked: {MARKUP} PP 2 did not run: {MARKUP}",
        "experts conforms fails",
        "TP 2 0.250 DP 2 fails",
        "Estimated at full size",
        "-50.0% ~\N{MINUS SIGN}1.0 GiB",
        "Not finite at step 2",
        f"step 2, rank 1, module decoder.layers.0, tensor output What went wrong {MARKUP} Replay again",
        "layers 32 4 32 32",
        f"Did you mean --swiglu? (1) --{MARKUP} Passed over (1) --lr Modelled (1) --bf16",
    )
    assert page.is_inert()


def test_the_page_of_the_planted_faults(tmp_path):
    missed, unrun = FAULTS[:2]
    outcomes = [Outcome(missed, MISSED, contracts=5, cases=40), Outcome(unrun, NOT_RUN, reason=MARKUP)]
    page = Page(faults_report.as_document(outcomes, Terms(0, True, 1, 1), 1.0), tmp_path)
    page.has_in_order(
        "0 of 2 planted faults caught",
        "1 of 2 faults were not run",
        MARKUP,
        f"Failures {missed.name}",
        f"Contracts passed: 5. Cases: 40. Replay mindspeed-verify faults --fault {missed.name}",
    )
    assert page.is_inert()


@pytest.mark.parametrize(
    "curve", [[4.2, 4.4, 4.3], [0.0], [5.0, 5.0], [1e-9, 3e30], [-1.0, 1.0], [None, 2.0, None, 1.0], [*range(500)]]
)
def test_a_curve_stays_inside_its_axes_and_a_lower_loss_is_lower(curve):
    drawn = chart.chart_of("", {"job": curve})
    points = [point for stretch in drawn.lines["job"] for point in stretch]
    finite = [loss for loss in curve if loss is not None]
    assert all(chart.LEFT <= x <= chart.RIGHT and chart.TOP <= y <= chart.BOTTOM for x, y in points)
    (low_y, low), *_, (high_y, high) = drawn.loss_labels
    for (_, y), loss in zip(points, finite, strict=True):
        assert math.isclose(
            (y - low_y) / (high_y - low_y), (loss - float(low)) / (float(high) - float(low)), abs_tol=0.01
        )
    assert high_y < low_y
    assert len(drawn.lines["job"]) == (2 if None in curve else 1)
