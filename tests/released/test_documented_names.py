"""A program that follows the docs of f0c7486 still finds every name that they show."""

import argparse
import configparser
import inspect
import logging
import os
import pkgutil
import runpy
import subprocess
import sys
from importlib import metadata
from inspect import Parameter
from pathlib import Path
from unittest import TestCase, mock

import pytest
import torch

import conformance
import mindspeed_npu
import mindspeed_ref
from conformance import emulator
from conformance.training import Job, Layout, Model, Run, enable
from tests.released import names

ROOT = Path(__file__).parents[2]
BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


@pytest.mark.parametrize(("name", "call"), names.PYTHON.items(), ids=names.PYTHON)
def test_a_python_name_takes_its_arguments(name, call):
    found = pkgutil.resolve_name(name)
    if call is None:
        return
    then, now = (inspect.signature(function).parameters for function in (eval(f"lambda {call}: None"), found))
    positions = [[p.name for p in side.values() if p.kind in BY_POSITION] for side in (then, now)]
    assert positions[1][: len(positions[0])] == positions[0]
    assert {key: now[key].default for key in then} == {key: p.default for key, p in then.items()}
    added = [p for key, p in now.items() if key not in then and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    assert [p.name for p in added if p.default is p.empty] == []


@pytest.mark.parametrize("package", [mindspeed_npu, mindspeed_ref], ids=["npu", "ref"])
def test_the_results_of_compression_keep_their_members(package):
    x = torch.ones(64, 64, requires_grad=True)
    compressed = package.compress(x)
    assert package is mindspeed_ref or compressed.shape == x.shape
    assert compressed.nbytes == compressed.device_nbytes + compressed.host_nbytes
    with package.compress_activations() as stats:
        loss = (x + 1).square().sum()
    assert 0 < stats.stored_bytes < stats.raw_bytes
    loss.backward()


def test_the_watch_and_the_observer_keep_their_members(tmp_path):
    seen = []

    def observer(call):
        seen.append((call.operator, call.arguments["tensor"].shape))
        call.after(seen.append)

    with mindspeed_npu.observe(observer) as handle:
        compressed = mindspeed_npu.compress(torch.ones(3))
        handle.remove()
    assert seen == [("compress", (3,)), compressed]
    watch = conformance.watch(every=1, folder=tmp_path, record=True, keep=1)
    mindspeed_npu.split_master(torch.ones(3))
    watch.stop()
    count = watch.counts["split_master"]
    assert (count.calls, count.checks, count.mismatches) == (1, 1, 0)
    assert (count.worst_share_of_bound, count.passed_over) == (None, {})
    assert (watch.steps, watch.mismatches, watch.files) == (0, 0, list(tmp_path.iterdir()))


def test_the_fixtures_and_meters_of_contracts_keep_their_members(subject):
    assert {"impl", "device", "place", "depth", "seed", "is_ours", "emulated"} <= set(dir(subject))
    assert {"operators", "launches", "cpu_fallbacks", "host_syncs", "peak_bytes"} <= set(dir(emulator.Measurement()))


def option_of(flag):
    name, _, value = flag.removeprefix("--").partition("=")
    option = name.removeprefix("no-").replace("-", "_")
    if not value:
        return option, not name.startswith("no-")
    return option, int(value) if value.isdigit() and option != "compress_activation" else value


def switch_on_every_flag(subject):
    try:
        for line in names.FLAGS:
            options = dict(map(option_of, line.split()))
            parsed = vars(mindspeed_npu.add_arguments(argparse.ArgumentParser()).parse_args(line.split()))
            assert options.items() <= parsed.items()
            with TestCase().assertLogs("mindspeed_npu", logging.INFO) as by_call:
                enable(subject, **options)
            command_line = mock.patch.object(sys, "argv", ["train.py", *line.split()])
            with command_line, TestCase().assertLogs("mindspeed_npu", logging.INFO) as by_import:
                runpy.run_module("mindspeed_npu.megatron_adaptor")
            for logs in (by_call, by_import):
                assert all(option in "".join(logs.output).replace("-", "_") for option in options), logs.output
    finally:
        enable(subject)


@pytest.mark.ranks(1)
def test_every_flag_is_parsed_and_switched_on_by_call_and_by_import(ranks):
    ranks.run(switch_on_every_flag)


def sync_by_name(subject):
    job = Job(subject, Run(Layout(ep=2), Model(layers=1, experts=2), {"split_param_sync": True}))
    assert [member.is_moe_param for member in job.optimizer.chained_optimizers] == ["dense", "moe"]
    job.chunks[0].start_param_sync(force_sync=True, force_dispatch=False, dense_or_moe_group="moe")


@pytest.mark.ranks(2)
def test_parameter_sync_keeps_its_labels_and_keywords(ranks):
    ranks.run(sync_by_name)


class Parsed(BaseException):
    """Stops a program once it has read its command line, with the words that it did not know."""


@pytest.mark.parametrize(("program", "lines"), names.COMMANDS.items(), ids=names.COMMANDS)
def test_a_program_takes_its_command_lines(program, lines, monkeypatch):
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(*arguments, **keywords):
        raise Parsed(parse(*arguments, **keywords)[1])

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", parse_and_stop)
    for line in lines:
        monkeypatch.setattr(sys, "argv", [program, *line.split()])
        with pytest.raises(Parsed) as stop:
            runpy.run_module(program, run_name="__main__")
        assert stop.value.args == ([],), line


def test_the_checkout_keeps_its_targets_extras_and_examples():
    subprocess.run(["make", "--dry-run", *names.MAKE_TARGETS], cwd=ROOT, check=True, capture_output=True, timeout=60)
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(ROOT / "tox.ini", "utf-8")
    assert {f"testenv:{name}" for name in names.TOX_ENVIRONMENTS} <= set(tox.sections())
    installed = metadata.distribution("mindspeed-conformance")
    assert set(names.EXTRAS) <= set(installed.metadata.get_all("Provides-Extra"))
    assert "mindspeed-verify" in installed.entry_points.names
    assert set(names.EXAMPLES) <= set(os.listdir(ROOT / "examples"))
    assert os.access(ROOT / ".ci" / "run", os.X_OK)
