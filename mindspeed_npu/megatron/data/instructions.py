"""The instruction data that MindSpeed-LLM's preprocess_data.py writes, as samples in Megatron's form."""

import math
import random
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from megatron.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split
from megatron.core.datasets.indexed_dataset import IndexedDataset
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from mindspeed_npu.megatron.data.cutting import IGNORED, cut_turns
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.data import TEMPLATES
from mindspeed_npu.megatron.protocols.config import Args

Ids = NDArray[np.int64]

_FIELDS = ("input_ids", "labels", "attention_mask")


class SpecialTokens(Protocol):
    eod: int


def _prefixes(prefix: str) -> list[str]:
    return [f"{prefix}_packed_{field}_document" for field in _FIELDS]


def check_files(data_path: Sequence[str] | None) -> None:
    if not data_path or len(data_path) > 1:
        raise ValueError(
            f"--is-instruction-dataset needs one prefix in --data-path, not {' '.join(data_path or ['none'])}"
        )
    files = [prefix + suffix for prefix in _prefixes(data_path[0]) for suffix in (".idx", ".bin")]
    if missing := [file for file in files if not Path(file).is_file()]:
        raise ValueError(
            f"--is-instruction-dataset finds no {missing[0]}. --data-path must be the --output-prefix that "
            "MindSpeed-LLM's preprocess_data.py was given, with an instruction handler"
        )


def build_datasets(
    options: Options, args: Args, tokenizer: SpecialTokens, sample_counts: Sequence[int | None]
) -> list["InstructionDataset | None"]:
    """For training, validation and test."""
    fields = [IndexedDataset(prefix) for prefix in _prefixes(args.data_path[0])]
    if not all(np.array_equal(field.sequence_lengths, fields[0].sequence_lengths) for field in fields):
        raise ValueError(f"the tokens, labels and masks of {args.data_path[0]} differ in their lengths")
    total = len(fields[0])
    ends = list(accumulate(round(share * total) for share in parse_and_normalize_split(args.split)))
    # The first part makes up for the rounding.
    parts = [range(*part) for part in pairwise([0, *(max(0, end + total - ends[-1]) for end in ends)])]
    return [
        InstructionDataset(fields, sample_order(options, args, part, count or len(part)), options, args, tokenizer)
        if part and count != 0
        else None
        for part, count in zip(parts, sample_counts, strict=True)
    ]


def sample_order(options: Options, args: Args, part: range, count: int) -> Ids:
    """Whole epochs, in MindSpeed-LLM's order. Every rank computes the same."""
    size = len(part) + (-len(part) % args.global_batch_size if options.padded_samples else 0)
    epochs = np.tile(part.start + np.arange(size) % len(part), (math.ceil(count / size), 1))
    if not options.no_shuffle:
        generator = np.random.RandomState(args.seed)
        for epoch in epochs:
            generator.shuffle(epoch)
    order = epochs.reshape(-1)
    if options.full_shuffle_instruction_dataset:
        listed = order.tolist()
        random.Random(args.seed).shuffle(listed)
        return np.array(listed)
    return order


class InstructionDataset(Dataset[dict[str, Tensor]]):
    """A sample has "tokens", the "labels" that follow them, "loss_mask" and "position_ids".

    It has "documents" too if some token must not see all earlier ones. Padding on the right needs none.
    """

    def __init__(self, fields: list[Any], order: Ids, options: Options, args: Args, tokenizer: SpecialTokens) -> None:
        self._fields, self._order, self._options, self._eod = fields, order, options, tokenizer.eod
        pad = getattr(tokenizer, "pad", None)
        self._pad = tokenizer.eod if pad is None or pad < 0 else pad
        self._seq_length, self._is_packed = args.seq_length, args.reset_attention_mask
        self._resets_positions = args.reset_attention_mask and args.reset_position_ids
        self._multiple = args.seq_length
        if options.no_pad_to_seq_lengths:
            cp_size = args.context_parallel_size
            sp_size = args.tensor_model_parallel_size if args.sequence_parallel else 1
            self._multiple = math.lcm(options.pad_to_multiple_of, sp_size * (2 * cp_size if cp_size > 1 else 1))

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[dict[str, Tensor]]:
        """torch's loader asks for a microbatch at once, so its samples can be padded to one length."""
        samples = [self._read(int(self._order[index])) for index in indexes]
        longest = max(len(tokens) for tokens, _, _ in samples)
        return [self._padded(*sample, longest + -longest % self._multiple) for sample in samples]

    def _read(self, number: int) -> tuple[Ids, Ids, Ids]:
        """Tokens, their own labels, and document numbers from 1 on."""
        options = self._options
        tokens, labels, marks = (field.get(number).astype(np.int64) for field in self._fields)
        if len(tokens) > self._seq_length and not (self._is_packed or options.cut_max_seqlen):
            efficient_eos = bool(options.prompt_type and TEMPLATES[options.prompt_type].efficient_eos)
            kept = cut_turns(labels, self._seq_length, efficient_eos)
        else:
            kept = np.arange(len(tokens))[: None if options.no_cut_token else self._seq_length]
        tokens, labels, marks = tokens[kept], labels[kept], marks[kept]
        starts = np.arange(len(tokens)) == 0
        if options.neat_pack:
            starts[1:] = marks[1:] != marks[:-1]
        elif self._is_packed:
            starts[1:] = tokens[:-1] == self._eod
            # Padding made of end tokens is one document, not thousands.
            starts[np.flatnonzero(labels != IGNORED).max(initial=0) + 2 :] = False
        return tokens, labels, starts.cumsum()

    def _padded(self, tokens: Ids, labels: Ids, documents: Ids, length: int) -> dict[str, Tensor]:
        on_left, missing = self._options.tokenizer_padding_side == "left", length - len(tokens)
        sides = (missing, 0) if on_left else (0, missing)
        documents = np.pad(documents, sides, constant_values=(0, documents[-1] + 1))
        following = np.append(np.pad(labels, sides, constant_values=IGNORED)[1:], IGNORED)
        positions = np.arange(length)
        sample = {
            "tokens": np.pad(tokens, sides, constant_values=self._pad),
            "labels": np.where(following == IGNORED, 0, following),
            "loss_mask": (following != IGNORED).astype(np.float32),
            "position_ids": positions - (np.searchsorted(documents, documents) if self._resets_positions else 0),
            **({"documents": documents} if self._is_packed or on_left else {}),
        }
        return {name: torch.from_numpy(values) for name, values in sample.items()}
