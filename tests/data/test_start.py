"""What training decides from its flags and paths before any rank can wait for another."""

from argparse import Namespace

import pytest

from mindspeed_npu.megatron.data import weights
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.data import DataFlags

LAYOUT = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 4, "expert_model_parallel_size": 8}
MIXED_RESUME = {"ckpt_step": 10, "ckpt_format": "torch", "use_distributed_optimizer": True}


def folder_with(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).touch()
    return str(folder)


def start(load, pretrained_checkpoint=None, **options):
    args = Namespace(load=load, pretrained_checkpoint=pretrained_checkpoint, **LAYOUT)
    weights.find_start(Options(**options), args)
    return args.load


@pytest.mark.parametrize("converts", [False, True])
@pytest.mark.parametrize("file", ["model-00001-of-00002.safetensors", "pytorch_model.bin"])
def test_huggingface_weights_are_refused_until_they_are_converted(tmp_path, file, converts):
    load = folder_with(tmp_path / "Qwen [3]", "config.json", file)
    # What a conversion that was interrupted leaves, and one for another layout.
    cache = tmp_path / "Qwen [3]/megatron_cache_tp2pp4ep8"
    folder_with(cache)
    folder_with(cache.with_name("megatron_cache_tp1pp4ep8"), "latest_checkpointed_iteration.txt")
    with pytest.raises(ValueError, match=r"--load .*Qwen \[3\] holds HuggingFace weights.*TP 2, PP 4 and EP 8"):
        start(load, enable_hf2mg_convert=converts)
    with pytest.raises(ValueError, match=r"--pretrained-checkpoint .* holds HuggingFace weights"):
        start(None, f"{load}/{file}", enable_hf2mg_convert=converts)
    folder_with(cache, "latest_checkpointed_iteration.txt")
    assert start(load, enable_hf2mg_convert=converts) == str(cache)
    elsewhere = folder_with(tmp_path / "elsewhere", "latest_checkpointed_iteration.txt")
    assert start(load, enable_hf2mg_convert=converts, mg_save_dir=elsewhere) == elsewhere


def test_only_a_start_that_asks_for_weights_needs_some(tmp_path):
    for load in (None, str(tmp_path), str(tmp_path / "absent")):
        assert start(load) == load
        with pytest.raises(ValueError, match="holds neither"):
            start(load, enable_hf2mg_convert=True)
    load = folder_with(tmp_path, "latest_checkpointed_iteration.txt", "model.safetensors")
    assert start(load, enable_hf2mg_convert=True) == load


def test_a_job_that_wants_huggingface_weights_is_told_that_none_are_written(caplog, monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    start(None)
    assert not caplog.messages
    start(None, enable_mg2hf_convert=True)
    assert "no HuggingFace weights will be written" in caplog.text


@pytest.mark.parametrize(
    ("options", "args", "mended", "named"),
    [
        ({}, {"tokenizer_type": "PretrainedFromHF"}, {"tokenizer_type": "NullTokenizer"}, "--tokenizer-name-or-path"),
        ({"neat_pack": True}, {}, {"reset_attention_mask": True}, "--reset-attention-mask"),
        ({"padded_vocab_size": 9}, LAYOUT, {"tensor_model_parallel_size": 3}, "--padded-vocab-size"),
        (
            {"no_pad_to_seq_lengths": True},
            {"num_experts": 4, "moe_token_dispatcher_type": "allgather"},
            {"moe_token_dispatcher_type": "alltoall"},
            "alltoall",
        ),
        (
            {"fix_sub_seq_length": 4},
            {"reset_attention_mask": True, "reset_position_ids": True, "seq_length": 8},
            {"reset_position_ids": False},
            "--fix-sub-seq-length",
        ),
        *(({}, MIXED_RESUME, {name: None}, "--ckpt-step") for name in MIXED_RESUME),
        *(({}, MIXED_RESUME, {name: True}, "--ckpt-step") for name in ("no_load_optim", "finetune")),
    ],
)
def test_flags_that_do_not_fit_together_are_named(options, args, mended, named):
    [problem] = DataFlags.run_problems(Options(**options), Namespace(**args))
    assert named in problem
    assert not list(DataFlags.run_problems(Options(**options), Namespace(**args | mended)))
