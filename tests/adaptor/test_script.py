"""What a script from MindSpeed meets at start-up: flags that we lack, MindSpeed's own adaptor, and the loop."""

import argparse
import importlib
import runpy
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent
from unittest import mock

import megatron
import pytest
import torch
import torch.distributed as dist

import mindspeed_npu
from conformance.training import enable
from mindspeed_npu.megatron import active, switch
from mindspeed_npu.megatron.flags.refused import GAPS
from mindspeed_npu.megatron.script import loop

UNSUPPORTED = [flag for gap in GAPS for flag in gap.flags]


def import_adaptor(line):
    with mock.patch.object(sys, "argv", ["pretrain_gpt.py", *line.split()]):
        runpy.run_module("mindspeed_npu.megatron_adaptor")


def test_the_flags_that_we_lack_are_listed_in_one_error():
    before = active.options(), switch._device
    with pytest.raises(ValueError, match="lacks these flags of MindSpeed") as refusal:
        import_adaptor("--swap-attention --lr 1 --tp-x=2 --tp-2d --stage dpo --tp-2d --input-jitter")
    listed = [line.partition(" (")[0].strip() for line in str(refusal.value).splitlines()[1:]]
    assert sorted(listed) == ["--input-jitter", "--stage dpo", "--tp-x, --tp-2d"]
    assert (active.options(), switch._device) == before


def test_enable_lists_them_too():
    with pytest.raises(ValueError, match=r"(?s)--lora-r.*--input-jitter"):
        mindspeed_npu.enable(lora_r=8, input_jitter=True)


def test_none_of_them_is_ours_or_listed_twice():
    ours = mindspeed_npu.add_arguments(argparse.ArgumentParser())._option_string_actions
    assert len(set(UNSUPPORTED)) == len(UNSUPPORTED)
    assert not set(UNSUPPORTED) & set(ours)


@contextmanager
def installed(files, path, *packages):
    """Puts these modules first on `path`, and forgets the `packages` that they make afterwards."""

    def own_modules():
        return {name: module for name, module in sys.modules.items() if name.startswith(packages)}

    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(dedent(text))
        hidden = {name: sys.modules.pop(name) for name in own_modules()}
        path.insert(0, folder)
        try:
            yield
        finally:
            mindspeed_npu.disable()
            path.remove(folder)
            for name in own_modules():
                del sys.modules[name]
            sys.modules.update(hidden)


MINDSPEED = {
    "mindspeed/__init__.py": "patched = False",
    "mindspeed/ops.py": "",
    "mindspeed/megatron_adaptor.py": "import mindspeed; mindspeed.patched = True",
}


def load_both(subject):
    with installed(MINDSPEED, sys.path, "mindspeed."):
        enable(subject)
        importlib.import_module("mindspeed.ops")
        assert importlib.util.find_spec("mindspeed.megatron_adaptor")
        assert not importlib.util.find_spec("mindspeed.megatron_adaptor_v2")
        with pytest.raises(RuntimeError, match=r"mindspeed\.megatron_adaptor"):
            importlib.import_module("mindspeed.megatron_adaptor")
        assert not sys.modules["mindspeed"].patched

        mindspeed_npu.disable()
        importlib.import_module("mindspeed.megatron_adaptor")
        with pytest.raises(RuntimeError, match=r"mindspeed\.megatron_adaptor"):
            import_adaptor("--use-flash-attn")
        assert switch._device is None
    del sys.modules["mindspeed"]


@pytest.mark.ranks(1)
def test_mindspeeds_adaptor_is_refused_in_either_order(ranks):
    ranks.run(load_both)


# Only source checkouts have the loop of 0.12 and 0.16. This has its shape: arguments are parsed while initializing,
# by functions that were imported by name, and it wants a CUDA card and its compiler.
OLDER_LOOP = {
    "training/__init__.py": """
        from .initialize import get_args, initialize_megatron
        from .training import pretrain

        def get_tokenizer(): ...
    """,
    "training/dist_signal_handler.py": "def get_device(local_rank=None): return local_rank",
    "training/global_vars.py": "def build_tokenizer(args): ...",
    "training/checkpointing.py": "def load_checkpoint(model, optimizer, scheduler, strict=True): return strict",
    "training/training.py": """
        import torch

        def pretrain(train_valid_test_dataset_provider, model_provider, model_type, forward_step_func):
            return forward_step_func(train_valid_test_dataset_provider([1, 2, 3]), model_provider)

        def num_floating_point_operations(args, batch_size): ...
        def track_moe_metrics(): ...

        def build_pretraining_data_loader(dataset, consumed_samples):
            return torch.utils.data.DataLoader(dataset) if dataset else None
    """,
    "training/utils.py": """
        import torch

        def get_device_arch_version():
            return torch.cuda.get_device_properties(0).major
    """,
    "training/arguments.py": """
        import argparse, os, torch
        from megatron.training.utils import get_device_arch_version

        class Arguments(argparse.Namespace):
            def __getattr__(self, name):
                return None

        def parse_args(extra_args_provider=None, ignore_unknown_args=False):
            parser = argparse.ArgumentParser(allow_abbrev=False)
            parser.add_argument("--transformer-impl", default="transformer_engine")
            parser.add_argument("--moe-token-dispatcher-type", choices=["allgather", "alltoall"])
            for flag in ("--use-flash-attn", "--moe-permute-fusion"):
                parser.add_argument(flag, action="store_true")
            parser.set_defaults(apply_rope_fusion=True, masked_softmax_fusion=True, context_parallel_size=1)
            parser.set_defaults(create_attention_mask_in_dataloader=True, optimizer="adam")
            parser = extra_args_provider(parser) if extra_args_provider else parser
            return Arguments(**vars(parser.parse_args()))

        def validate_args(args, defaults={}):
            assert torch.cuda.get_device_capability()[0] >= 8
            assert get_device_arch_version() >= 10 or os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
            return args
    """,
    "training/initialize.py": """
        import torch
        from megatron.training.arguments import parse_args, validate_args

        def initialize_megatron(extra_args_provider=None, args_defaults={}, unknown=False, allow_no_cuda=False):
            global args
            assert allow_no_cuda or torch.cuda.is_available()
            args = validate_args(parse_args(extra_args_provider, unknown), args_defaults)
            _compile_dependencies()
            return args

        def get_args():
            return args

        def _compile_dependencies():
            raise FileNotFoundError("nvcc")
    """,
}


def with_own_flags(parser):
    parser.add_argument("--use-fused-rmsnorm", action="store_true")
    parser.add_argument("--tp-2d", action="store_true")
    return parser


def with_defaults(**values):
    return lambda parser: parser.set_defaults(**values) or parser


def start_older_loop(subject, imported_first):
    def start(line, *arguments):
        with mock.patch.object(sys, "argv", ["pretrain_gpt.py", *line.split()]):
            return importlib.import_module("megatron.training").initialize_megatron(*arguments)

    path, capability = list(megatron.__path__), torch.cuda.get_device_capability
    with mock.patch.dict(vars(megatron), __path__=path), installed(OLDER_LOOP, path, "megatron.training"):
        mindspeed_npu.disable()
        if imported_first:
            importlib.import_module("megatron.training")
        enable(subject, compress_optimizer=True)
        assert ("megatron.training" in sys.modules) == imported_first

        line = "--use-flash-attn --hccl-slice-size 7 --moe-token-dispatcher-type alltoall_seq --moe-permute-fusion"
        args = start(f"{line} --use-fused-rmsnorm --tp-2d", with_own_flags)
        assert (args.transformer_impl, args.moe_token_dispatcher_type) == ("local", "alltoall")
        assert not any((args.apply_rope_fusion, args.masked_softmax_fusion, args.moe_permute_fusion))
        on = {"compress_optimizer", "use_flash_attn", "hccl_slice_size", "use_fused_rmsnorm", "moe_permute_fusion"}
        assert set(active.options().given()) == on
        assert torch.cuda.get_device_capability is capability
        assert not args.create_attention_mask_in_dataloader
        training = sys.modules["megatron.training"]
        assert training.pretrain(sum, "model", None, lambda *given: given) == (6, "model")
        assert training.checkpointing.load_checkpoint(1, 2, 3)
        if subject.device.type == "cpu":
            build, state = (
                sys.modules["megatron.training.training"].build_pretraining_data_loader,
                torch.get_rng_state(),
            )
            assert (len(list(build([1, 2], 0))), build([], 0)) == (2, None)
            assert torch.equal(torch.get_rng_state(), state)
        if subject.device.type == "npu":
            assert sys.modules["megatron.training.dist_signal_handler"].get_device().type == "npu"
        start("", with_defaults(moe_grouped_gemm=True, fp8_recipe="delayed"))
        assert set(active.options().given()) == {*on, "moe_grouped_gemm"}
        for experts, spec in ((None, "transformer_engine"), (4, "local")):
            assert start("", with_defaults(qk_l2_norm=True, num_experts=experts)).transformer_impl == spec
        with pytest.raises(ValueError, match=r"(?s)--tp-2d.*--input-jitter"):
            start("--tp-2d --input-jitter")
        assert start(
            "--load-checkpoint-loosely", with_defaults(reset_attention_mask=True)
        ).create_attention_mask_in_dataloader
        assert not training.checkpointing.load_checkpoint(1, 2, 3)
        with pytest.raises(ValueError, match="holds neither"):
            start("--enable-hf2mg-convert")
        with pytest.raises(ValueError, match="--neat-pack"):
            start("--neat-pack")
        with mock.patch.dict(sys.modules, {"mindspeed_llm.megatron_adaptor": sys}), pytest.raises(RuntimeError):
            start("")

        mindspeed_npu.disable()
        with pytest.raises(AssertionError):
            start("")


@pytest.mark.ranks(1)
@pytest.mark.parametrize("imported_first", [False, True])
def test_a_loop_of_the_older_shape_starts(ranks, imported_first):
    ranks.run(start_older_loop, imported_first)


def reduce_doubles(subject):
    all_reduce, rank = loop.reducing_doubles(dist.all_reduce), dist.get_rank()
    # As large as a clock time, so that fp32 would lose the seconds.
    now = 1_800_000_000.25
    found = []
    for op in (dist.ReduceOp.MIN, dist.ReduceOp.MAX, dist.ReduceOp.SUM):
        times = torch.tensor([now + rank, now - rank], dtype=torch.float64).to(subject.device)
        all_reduce(times, op=op)
        found.append([time - now for time in times.cpu().tolist()])
    count = torch.ones(1, device=subject.device)
    all_reduce(count)
    assert (found, count.item()) == ([[0, -1], [1, 0], [now + 1, now - 1]], 2)


@pytest.mark.emulator
@pytest.mark.ranks(2)
def test_the_loops_clock_times_are_reduced_though_hccl_refuses_float64(ranks):
    ranks.run(reduce_doubles)
