"""Other releases of Megatron, and none: what warns, what is refused, and what the gate says."""

import configparser
import json
import os
import re
import runpy
import subprocess
import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import SkipTest, mock

import pytest
import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import ChainedOptimizer, DistributedOptimizer, OptimizerConfig
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe import token_dispatcher
from megatron.core.transformer.transformer_layer import TransformerLayer

import mindspeed_npu
from conformance.contracts.norm_linear.layers import building
from conformance.training import Job, Model, Run, enable
from mindspeed_npu.megatron import patching, versions
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.layernorm_linear import LayerNormColumnParallelLinear, adapt_submodules
from mindspeed_npu.megatron.protocols import config as protocols
from mindspeed_npu.megatron.versions import specs

ROOT = Path(__file__).parents[2]


def warnings_of_enable(subject, release):
    enable(subject)
    mindspeed_npu.disable()
    with mock.patch.object(versions, "installed", return_value=release), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        enable(subject)
    return [str(warning.message) for warning in seen if "mindspeed_npu" in str(warning.message)]


@pytest.mark.ranks(1)
def test_an_untested_release_warns(ranks):
    assert ranks.run(warnings_of_enable, versions.TESTED[0]) == [[]]
    ((message,),) = ranks.run(warnings_of_enable, "0.99.0rc1")
    assert all(release in message for release in (*versions.TESTED, "0.99.0rc1"))


def lose_names(subject):
    stock = mindspeed_npu.disable() or TransformerLayer.__init__
    for owner, name in (
        (token_dispatcher, "maybe_move_tensor_to_cpu"),
        (token_dispatcher, "MoEAllGatherTokenDispatcher"),
        (DistributedOptimizer, "_copy_main_params_to_model_params"),
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(owner, name)
            with pytest.raises(ImportError, match=name):
                enable(subject)
        assert TransformerLayer.__init__ is stock


@pytest.mark.ranks(1)
def test_a_name_that_is_replaced_extended_or_overridden_must_exist(ranks):
    ranks.run(lose_names)


def lose_the_buckets(subject):
    job = Job(subject, Run(model=Model(layers=1)))
    del job.chunks[0].expert_parallel_bucket_groups
    enable(subject, split_param_sync=True)
    with pytest.raises(ImportError, match="expert_parallel_bucket_groups"):
        ChainedOptimizer(job.optimizer.chained_optimizers)
    enable(subject)


@pytest.mark.ranks(1)
def test_the_sync_is_not_left_unsplit(ranks):
    ranks.run(lose_the_buckets)


def build_from_an_unknown_spec(subject):
    submodules = get_gpt_layer_local_spec().submodules
    parts = specs.submodules_of(submodules.mlp)
    with building(subject, fused_norm_linear=True) as config:

        class Disguised:
            def __new__(cls, config, **_):
                return MLP(config, parts)

        with pytest.raises(ValueError, match=r"--fused-norm-linear.*spec of mlp"):
            TransformerLayer(config, replace(submodules, mlp=Disguised))


@pytest.mark.ranks(1)
def test_a_stock_block_is_not_left_unfused(ranks):
    ranks.run(build_from_an_unknown_spec)


def test_a_spec_may_be_a_partial():
    submodules = get_gpt_layer_local_spec().submodules
    parts = specs.submodules_of(submodules.mlp)
    by_classmethod = classmethod(lambda cls: None).__get__(None, MLP)
    for builder in (MLP, by_classmethod):
        given = replace(submodules, mlp=partial(builder, submodules=parts, input_size=3))
        fused = adapt_submodules(given, None, Options(fused_norm_linear=True)).mlp
        assert fused.func is builder
        assert fused.keywords == {
            "submodules": replace(parts, linear_fc1=LayerNormColumnParallelLinear),
            "input_size": 3,
        }
    assert specs.with_class(partial(list, a=1), dict)() == {"a": 1}


def test_a_passing_replacement_is_undone_after_an_error():
    stock = token_dispatcher.all_to_all
    with pytest.raises(TypeError), patching.instead(token_dispatcher, all_to_all=None):
        token_dispatcher.all_to_all()
    assert token_dispatcher.all_to_all is stock


def test_megatrons_configs_have_the_fields_that_our_protocols_name():
    for protocol, config in (
        (protocols.Config, TransformerConfig),
        (protocols.LatentConfig, MLATransformerConfig),
        (protocols.OptimizerConfig, OptimizerConfig),
        (protocols.DDPConfig, DistributedDataParallelConfig),
    ):
        assert set(protocol.__annotations__) - set(config.__dataclass_fields__) == set()


def lack(subject):
    if torch.distributed.get_rank() == 1:
        raise SkipTest("no such thing")


@pytest.mark.ranks(2)
def test_what_a_rank_cannot_run_reaches_the_report_with_its_reason(ranks):
    with pytest.raises(SkipTest, match="no such thing"):
        ranks.run(lack)


def test_only_the_modules_for_releases_know_the_release():
    knowing = {
        path.relative_to(ROOT).as_posix().partition("versions")[0]
        for package in ("mindspeed_npu", "conformance")
        for path in (ROOT / package).rglob("*.py")
        if re.search(r"is_0_12|is_megatron_min_version|core\.__version__", path.read_text())
    }
    assert knowing == {"mindspeed_npu/megatron/", "mindspeed_npu/megatron/patches/releases.py", "conformance/training/"}


def test_each_tested_release_can_be_installed_and_has_a_tox_environment():
    tox = configparser.ConfigParser()
    tox.read(ROOT / "tox.ini")
    assert tuple(runpy.run_path(str(ROOT / "tools" / "install.py"))["STACKS"]) == versions.TESTED
    assert all(f"testenv:megatron-{release}" in tox for release in versions.TESTED)


def test_without_megatron_enable_says_what_to_install():
    with mock.patch.object(versions, "find_spec", return_value=None), pytest.raises(ImportError, match="PYTHONPATH"):
        versions.installed.__wrapped__()


@pytest.mark.depth("default")
def test_without_megatron_the_gate_runs_the_rest_and_says_so(tmp_path):
    (tmp_path / "megatron.py").write_text("raise ModuleNotFoundError('not here', name='megatron')")
    folder, report = "conformance/contracts/param_sync", tmp_path / "report.json"
    command = [sys.executable, "-m", "pytest", folder, "--quick", "--max-ranks", "1", f"--json={report}"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT)])}
    environment.pop("PYTEST_DISABLE_PLUGIN_AUTOLOAD", None)
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout
    by_name = {contract["name"]: contract for contract in json.loads(report.read_text())["contracts"]}
    missed = by_name["param_sync/test_megatron.py::every_contract"]
    assert (missed["verdict"], missed["features"]) == ("not run", ["param-sync"])
    assert "megatron-core" in missed["message"]
    assert any(name.startswith("param_sync/test_sync_params.py") for name in by_name)
