"""The part of the plugin that lives where tests run: it selects contracts, serves their fixtures and sends evidence."""

import dataclasses
import gc
import os
import re
import tempfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

import pytest
import torch
from hypothesis.configuration import set_hypothesis_home_dir

from conformance import emulator
from conformance.against import why_not_checked
from conformance.contract import Terms
from conformance.ranks import RankHang, RankPool, Ranks
from conformance.ranks.hosts import ThisHost
from conformance.ranks.launch import LaunchedHosts
from conformance.report.model import ABSENT
from conformance.run import cuda, evidence, watchdog
from conformance.run.settings import DEPTHS, Settings
from conformance.run.subject import Subject

_FILES_FOR_MINDSPEED = (
    "against/*.py",
    *(f"experts/test_{name}.py" for name in ("arithmetic", "behaviour", "edges")),
    *(f"norm_linear/test_{name}.py" for name in ("values", "behaviour", "edges", "ranks")),
)
# MindSpeed recomputes in a whole transformer layer, so one operator cannot show what that saves.
_NOT_FOR_MINDSPEED = ("test_less_is_kept_for_backward", "test_fusion_and_recompute_free_memory")


class ContractSession:
    def __init__(self, config: pytest.Config, settings: Settings, notes: watchdog.Notes) -> None:
        self._settings = settings
        self._notes = notes
        self._worker_count: int = getattr(config, "workerinput", {}).get("workercount", 0)
        self._pool = RankPool(LaunchedHosts(settings) if config.option.launched_ranks else ThisHost(settings))
        # Hypothesis's caches would otherwise appear in the user's current folder.
        set_hypothesis_home_dir(os.path.join(tempfile.gettempdir(), f"mindspeed-verify-hypothesis-{os.getuid()}"))
        if settings.device.kind == "npu":
            import_module("torch_npu")

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        """Under --against, no file may import Megatron before MindSpeed has patched it."""
        if self._settings.against and collection_path.is_file():
            return not any(map(collection_path.match, _FILES_FOR_MINDSPEED)) or None
        return None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        terms = _terms(metafunc.definition)
        if terms and terms.portable and self._subject().is_ours:
            ways = [False, True] if terms.portable in (True, self._settings.device.kind) else [False]
            metafunc.parametrize("subject", ways, ids=["native", "portable"][: len(ways)], indirect=True)

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        config.hook.pytest_deselected(items=[item for item in items if not self._applies(item)])
        # Contracts of one size stand together, so that the ranks keep their process groups.
        items[:] = sorted(filter(self._applies, items), key=_order)
        # What is loaded stays loaded, and the memory meters need not walk through it.
        gc.freeze()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        evidence.take()
        count = _rank_count(item)
        _skip_if_absent([name for name in _covered(item) if name in self._settings.absent])
        if count > self._settings.max_ranks:
            pytest.skip(f"needs {count} ranks, above --max-ranks")
        if count > self._pool.hosts.capacity:
            pytest.skip(f"needs {count} ranks, and there is room for {self._pool.hosts.capacity}")
        if lost := self._notes.given_up(_covered(item)):
            pytest.skip(f"an earlier contract on {', '.join(lost)} hung or crashed")
        if (kind := self._settings.device.kind) != "cpu":
            self._pool.reserve(count)
            getattr(torch, kind).set_device(self._pool.hosts.card(0))
        if kind == "cuda":
            cuda.prepare(trains=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        # Only a worker can be ended and replaced. Other tests start whole runs, and bound those themselves.
        watched = self._worker_count and _terms(item)
        with watchdog.watching(self._notes, self._settings.hang_seconds) if watched else nullcontext():
            if not (subject := self._subject()).is_ours:
                # The first look at the module knows nothing if that import was cut short.
                _skip_if_absent([name for name in _covered(item) if not hasattr(subject.impl, name)])
            try:
                return (yield)
            except RankHang:
                self._notes.give_up_on(_covered(item))
                raise
            except Exception as failure:
                if self._settings.against:
                    _skip_if_we_lack(failure)
                raise

    def pytest_runtest_teardown(self) -> None:
        if self._settings.device.is_hardware and self._worker_count > 1:
            self._pool.close()  # other workers wait for the cards

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if terms := _terms(item):
            # Plain data, which xdist carries to the controller with the report.
            report.contract = {  # type: ignore[attr-defined]
                "name": _name(item),
                "features": list(terms.features),
                "names": list(terms.names),
                "ranks": _rank_count(item),
                "evidence": dataclasses.asdict(evidence.take()),
            }
        return report

    def pytest_unconfigure(self) -> None:
        self._pool.close()

    @pytest.fixture
    def subject(self, request: pytest.FixtureRequest) -> Iterator[Subject]:
        seed = zlib.crc32(f"{self._settings.seed} {_name(request.node)}".encode())
        subject = Subject(self._settings, seed, portable=getattr(request, "param", False))
        torch.default_generator.manual_seed(seed)
        with subject.kernels():
            yield subject

    @pytest.fixture
    def ranks(self, request: pytest.FixtureRequest, subject: Subject) -> Ranks:
        terms, device = _terms(request.node), self._settings.device
        if terms and terms.chip and terms.chip != device.chip:
            settings = dataclasses.replace(self._settings, device=dataclasses.replace(device, chip=terms.chip))
            subject = dataclasses.replace(subject, settings=settings)
            return Ranks(self._pool, _rank_count(request.node), subject, emulator.environment(terms.chip))
        # Megatron starts once in a process, for one size of the world.
        environment = {"WORLD_SIZE": str(_rank_count(request.node))} if self._settings.against else {}
        return Ranks(self._pool, _rank_count(request.node), subject, environment)

    def _subject(self) -> Subject:
        return Subject(self._settings)

    def _applies(self, item: pytest.Item) -> bool:
        settings, terms = self._settings, _terms(item)
        if any(DEPTHS.index(mark.args[0]) > DEPTHS.index(settings.depth) for mark in item.iter_markers("depth")):
            return False
        if item.get_closest_marker("emulator") and not settings.device.emulated:
            return False
        if terms is None:
            return settings.contract is None
        places = {settings.device.kind, "emulated"} if settings.device.emulated else {settings.device.kind}
        ranks_change_chip = settings.device.emulated and "ranks" in getattr(item, "fixturenames", ())
        return (
            _is_named(item, settings.contract)
            and not set(terms.features).isdisjoint(settings.features)
            and (self._subject().is_ours or not terms.ours)
            and (terms.against or _is_offered(item, self._subject()) if settings.against else not terms.against)
            and (not terms.devices or not places.isdisjoint(terms.devices))
            and (terms.chip in (None, settings.device.chip) or ranks_change_chip)
        )


def _is_offered(item: pytest.Item, subject: Subject) -> bool:
    """What MindSpeed has under no name of ours is not absent: the probes judge it. Each rank must import it anew."""
    is_small = _rank_count(item) <= 2 or subject.depth == "deep"
    is_fair = not item.name.startswith(_NOT_FOR_MINDSPEED)
    return is_small and is_fair and all(hasattr(subject.impl, name) for name in _covered(item))


def _order(item: pytest.Item) -> tuple[object, ...]:
    """Probes come first, so that the others can leave out what they found, and by flags, which need new ranks."""
    terms = _terms(item)
    flags = item.callspec.params["flags"] if terms and terms.against else None  # type: ignore[attr-defined]
    return flags is None, _rank_count(item), len(flags or ()), flags or ()


def _skip_if_absent(names: list[str]) -> None:
    if names:
        pytest.skip(f"{ABSENT}: {', '.join(names)}")


def _skip_if_we_lack(failure: Exception) -> None:
    """A stand-in or a model may first be missed in a backward pass, or on a rank, whose failure is text."""
    on_a_rank = re.search(r"(?:NoStandInError|MissingModelError): (.*)", str(failure))
    if reason := on_a_rank[1] if on_a_rank else why_not_checked(failure):
        pytest.skip(reason)


def _terms(item: pytest.Item) -> Terms | None:
    mark = item.get_closest_marker("contract")
    return mark.kwargs["terms"] if mark else None


def _covered(item: pytest.Item) -> tuple[str, ...]:
    terms = _terms(item)
    return terms.names if terms else ()


def _rank_count(item: pytest.Item) -> int:
    return max((mark.args[0] for mark in item.iter_markers("ranks")), default=1)


def _name(item: pytest.Item) -> str:
    """The same from a checkout and from an installed wheel."""
    return item.nodeid.rpartition("contracts/")[2]


def _is_named(item: pytest.Item, wanted: str | None) -> bool:
    """`wanted` is a contract's name, or the folder, file or test that it belongs to."""
    name = _name(item)
    return wanted is None or name == wanted or name.startswith(tuple(wanted.rstrip("/") + cut for cut in "/:["))
