"""`--tokenizer-type PretrainedFromHF`."""

import logging
from importlib.util import find_spec
from typing import Any

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.data import HUGGINGFACE, TEMPLATES
from mindspeed_npu.megatron.flags.idle import announce
from mindspeed_npu.megatron.protocols import Function
from mindspeed_npu.megatron.protocols.config import Args
from mindspeed_npu.megatron.versions import loop as by_release


class PretrainedTokenizer:
    """What Megatron's loop and datasets ask of a tokenizer. `tokenizer` is transformers' own."""

    def __init__(self, options: Options, extra_ids: int = 0) -> None:
        self.tokenizer = _load(options)
        self.tokenizer.add_tokens([f"<extra_id_{number}>" for number in range(extra_ids)], special_tokens=True)
        if options.prompt_type:
            template = TEMPLATES[options.prompt_type]
            self.tokenizer.add_special_tokens(
                {"eos_token": template.eos or self.tokenizer.eos_token or "<|endoftext|>"}
            )
            self.tokenizer.add_tokens(list(template.stop_words), special_tokens=True)
        if self.tokenizer.eos_token_id is None:
            raise ValueError(f"the tokenizer in {options.tokenizer_name_or_path} has no eos_token to end documents")
        self.eod = self.eos = int(self.tokenizer.eos_token_id)
        self.pad = self.eos if self.tokenizer.pad_token_id is None else int(self.tokenizer.pad_token_id)
        self.vocab_size = len(self.tokenizer)
        # Part of the names of the datasets' cached indexes.
        self.unique_identifiers = {"class": HUGGINGFACE, "tokenizer_path": [options.tokenizer_name_or_path]}

    def tokenize(self, text: str) -> list[int]:
        return self.tokenize_all([text])[0]

    def tokenize_all(self, texts: list[str]) -> list[list[int]]:
        # Not verbose: a document may well be longer than the model's sequences.
        return list(self.tokenizer(texts, verbose=False)["input_ids"])

    def detokenize(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids))


def _load(options: Options) -> Any:
    if not find_spec("transformers"):
        raise ImportError(f"--tokenizer-type {HUGGINGFACE} needs transformers: pip install transformers")
    from transformers import AutoTokenizer

    path = options.tokenizer_name_or_path
    try:
        return AutoTokenizer.from_pretrained(
            path,
            use_fast=not options.tokenizer_not_use_fast,
            trust_remote_code=options.trust_remote_code,
            local_files_only=True,
        )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"--tokenizer-name-or-path {path} gives no tokenizer. Nothing is downloaded, and code in that folder runs "
            f"only with --trust-remote-code. transformers says: {error}"
        ) from error


def building(build_tokenizer: Function) -> Function:
    def build(args: Args, **kwargs: object) -> object:
        if args.tokenizer_type != HUGGINGFACE:
            return build_tokenizer(args, **kwargs)
        tokenizer = PretrainedTokenizer(active.options(), args.vocab_extra_ids)
        by_release.use_global_tokenizer(args)
        if args.padded_vocab_size is None:
            multiple = args.make_vocab_size_divisible_by * args.tensor_model_parallel_size
            args.padded_vocab_size = tokenizer.vocab_size + -tokenizer.vocab_size % multiple
        elif args.padded_vocab_size < tokenizer.vocab_size:
            # Some published models have no rows for their tokenizers' last special tokens.
            announce(
                f"mindspeed_npu: the tokenizer has {tokenizer.vocab_size} tokens, but --padded-vocab-size is "
                f"{args.padded_vocab_size}: the data must not use the others",
                logging.WARNING,
            )
        return tokenizer

    return build
