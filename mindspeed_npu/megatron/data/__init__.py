"""MindSpeed-LLM's tokenizer, datasets and starting weights, in Megatron's own training loop."""

import inspect
from collections.abc import Iterator
from importlib import import_module

import torch

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.data import instructions, raw, tokenizer, weights
from mindspeed_npu.megatron.data.feed import Feed
from mindspeed_npu.megatron.flags.data import HUGGINGFACE
from mindspeed_npu.megatron.patching import LOOP, Patch, wrap, wrap_in_loop
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Args
from mindspeed_npu.megatron.protocols.data import Dataset


def loop_patches() -> Iterator[Patch]:
    yield from wrap_in_loop(
        "arguments",
        "validate_args",
        checking_paths,
        "Megatron takes a HuggingFace folder for no checkpoint, and builds masks that flash attention does not read",
    )
    yield from wrap_in_loop("global_vars", "build_tokenizer", tokenizer.building, f"it knows no {HUGGINGFACE}")
    yield from wrap_in_loop("initialize", "initialize_megatron", tokenizing_raw_data, "it reads only indexed datasets")
    yield from wrap_in_loop(
        "training",
        "pretrain",
        feeding,
        "it reads no instruction data, shows documents' ends to only two stages, and builds indexes on only one node",
    )
    yield from wrap_in_loop(
        "checkpointing", "load_checkpoint", weights.loading_loosely, "it has no flag for strict=False"
    )
    yield wrap(
        "megatron.core.datasets.gpt_dataset:GPTDataset",
        "__getitem__",
        keeping_loss_mask,
        "a pad token's place stays masked in all later samples: if end tokens are pad tokens, soon nothing is learned",
    )


def keeping_loss_mask(get_item: Function) -> Function:
    def get(dataset: Dataset, index: int | None) -> object:
        sample = get_item(dataset, index)
        if dataset.masks_and_position_ids_are_cached:
            dataset.cached_loss_mask = torch.ones_like(dataset.cached_loss_mask)
        return sample

    return get


def checking_paths(validate_args: Function) -> Function:
    """Here no process group exists yet, so no rank can be left waiting."""

    def validate(args: Args, *rest: object, **kwargs: object) -> object:
        validated = validate_args(args, *rest, **kwargs)
        options = active.options()
        weights.find_start(options, args)
        raw.check(options, args)
        if options.is_instruction_dataset:
            instructions.check_files(args.data_path)
        if (options.use_flash_attn or args.context_parallel_size > 1) and not args.reset_attention_mask:
            args.create_attention_mask_in_dataloader = False
        return validated

    return validate


def tokenizing_raw_data(initialize_megatron: Function) -> Function:
    def initialize(*args: object, **kwargs: object) -> object:
        result = initialize_megatron(*args, **kwargs)
        loop = import_module(LOOP)
        raw.tokenize_paths(active.options(), loop.get_args(), loop.get_tokenizer)
        return result

    return initialize


def feeding(pretrain: Function) -> Function:
    def run(*args: object, **kwargs: object) -> object:
        call = inspect.signature(pretrain).bind(*args, **kwargs)
        given = call.arguments
        feed = Feed(given["train_valid_test_dataset_provider"], given["forward_step_func"], import_module(LOOP))
        given.update(train_valid_test_dataset_provider=feed, forward_step_func=feed.forward_step)
        return pretrain(*call.args, **call.kwargs)

    return run
