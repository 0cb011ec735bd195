"""Instruction data, against samples worked by hand."""

from argparse import Namespace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from torch.utils.data import DataLoader

from mindspeed_npu.megatron.data import instructions
from mindspeed_npu.megatron.data.cutting import cut_turns
from mindspeed_npu.megatron.features import Options

X, END, PAD = -100, 2, 9
ARGS = {
    "seq_length": 8,
    "split": "1",
    "seed": 5,
    "global_batch_size": 4,
    "reset_attention_mask": False,
    "reset_position_ids": False,
    "sequence_parallel": False,
    "tensor_model_parallel_size": 1,
    "context_parallel_size": 1,
}
SHORT = ([11, 12, 13, END], [X, X, 13, END], [1, 1, 1, 1])
# Two conversations, the first with an end token after its prompt too.
PACKED = ([11, END, 13, END, 15, END, END, END], [X, X, 13, END, X, END, X, X], [1, 1, 1, 1, 2, 2, 0, 0])
LONG = (list(range(20, 32)), [X] * 9 + [29, 30, 31], [1] * 12)


@pytest.fixture
def build(tmp_path):
    def build(samples, counts=(1, 0, 0), **given):
        for field, rows in zip(("input_ids", "labels", "attention_mask"), zip(*samples, strict=True), strict=True):
            builder = IndexedDatasetBuilder(f"{tmp_path}/a[1]_packed_{field}_document.bin")
            for row in rows:
                builder.add_item(torch.tensor(row))
                builder.end_document()
            builder.finalize(f"{tmp_path}/a[1]_packed_{field}_document.idx")
        args = Namespace(data_path=[f"{tmp_path}/a[1]"], **{name: given.pop(name, ARGS[name]) for name in ARGS})
        instructions.check_files(args.data_path)
        return instructions.build_datasets(Options(**given), args, SimpleNamespace(eod=END, pad=PAD), counts)

    return build


def listed(sample):
    return {name: values.tolist() for name, values in sample.items()}


def test_each_token_learns_the_next_if_that_is_part_of_an_answer(build):
    train, valid, test = build([SHORT])
    assert (valid, test) == (None, None)
    assert listed(train[0]) == {
        "tokens": [11, 12, 13, END, PAD, PAD, PAD, PAD],
        "labels": [0, 13, END, 0, 0, 0, 0, 0],
        "loss_mask": [0, 1, 1, 0, 0, 0, 0, 0],
        "position_ids": list(range(8)),
    }


def test_padding_on_the_left_is_a_document_of_its_own(build):
    sample = listed(build([SHORT], tokenizer_padding_side="left")[0][0])
    assert sample["tokens"] == [PAD] * 4 + SHORT[0]
    assert sample["labels"] == [0, 0, 0, 0, 0, 13, END, 0]
    assert sample["documents"] == [0] * 4 + [1] * 4


@pytest.mark.parametrize(
    ("given", "documents", "positions"),
    [
        ({}, [1, 1, 2, 2, 3, 3, 4, 4], list(range(8))),
        ({"neat_pack": True, "reset_position_ids": True}, [1, 1, 1, 1, 2, 2, 3, 3], [0, 1, 2, 3, 0, 1, 0, 1]),
    ],
)
def test_documents_end_at_end_tokens_or_where_the_data_says(build, given, documents, positions):
    sample = listed(build([PACKED], reset_attention_mask=True, **given)[0][0])
    assert (sample["documents"], sample["position_ids"]) == (documents, positions)
    assert sample["loss_mask"] == [0, 1, 1, 0, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("given", "length"),
    [
        ({}, 5),
        ({"pad_to_multiple_of": 3}, 6),
        ({"tensor_model_parallel_size": 4}, 5),
        ({"tensor_model_parallel_size": 4, "sequence_parallel": True}, 8),
        ({"tensor_model_parallel_size": 2, "sequence_parallel": True, "context_parallel_size": 3}, 12),
    ],
)
def test_a_microbatch_is_as_long_as_its_longest_sample_and_the_layout_need(build, given, length):
    longer = ([11, 12, 13, 14, END], [X, X, X, 14, END], [1] * 5)
    train = build([SHORT, longer], **{"no_pad_to_seq_lengths": True, "pad_to_multiple_of": 1, **given})[0]
    assert {values.shape for values in next(iter(DataLoader(train, 2))).values()} == {(2, length)}


@pytest.mark.parametrize(
    ("given", "tokens"),
    [
        ({}, [20, 21, 22, 23, 24, 29, 30, 31]),
        ({"prompt_type": "gemma"}, [20, 21, 22, 23, 24, 28, 29, 31]),
        ({"cut_max_seqlen": True}, list(range(20, 28))),
        ({"cut_max_seqlen": True, "no_cut_token": True}, [*range(20, 32), PAD, PAD, PAD, PAD]),
    ],
)
def test_a_long_sample_keeps_its_answer_unless_it_is_cut_at_the_end(build, given, tokens):
    assert build([LONG], **given)[0][0]["tokens"].tolist() == tokens


@pytest.mark.parametrize(
    ("parts", "kept"),
    [((2, 20), [2, 8]), ((20, 2), [8, 2]), ((12, 8), [6, 4]), ((2, 2, 10, 2, 5, 5), [2, 2, 4, 2, 0, 0])],
)
def test_turns_are_cut_in_order_and_a_short_part_stays_whole(parts, kept):
    part_of = np.repeat(range(len(parts)), parts)
    places = cut_turns(np.where(part_of % 2, 7, X), 10, efficient_eos=False)
    assert np.bincount(part_of[places], minlength=len(parts)).tolist() == kept


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([X, X, 7]), min_size=13, max_size=40), st.integers(2, 12), st.booleans())
def test_any_labels_are_cut_to_fit_and_stay_in_order(labels, limit, efficient_eos):
    places = cut_turns(np.array(labels), limit, efficient_eos)
    assert 0 < len(places) <= limit
    assert (np.diff(places) >= 0).all()


def orders(build, count, counts, **given):
    samples = [([number, END], [X, END], [1, 1]) for number in range(count)]
    return [part and [int(part[i]["tokens"][0]) for i in range(len(part))] for part in build(samples, counts, **given)]


def test_the_order_is_numpys_shuffle_of_each_epoch(build):
    generator = np.random.RandomState(5)
    epochs = [generator.permutation(6).tolist() for _ in range(2)]
    assert orders(build, 6, (7, 0, 0))[0] == epochs[0] + epochs[1]
    across = orders(build, 6, (7, 0, 0), full_shuffle_instruction_dataset=True)[0]
    assert sorted(across) == sorted(epochs[0] + epochs[1])
    assert len(set(across[:6])) < 6


def test_the_parts_of_a_split_share_no_sample_even_when_filled_up(build):
    found = orders(build, 10, (1, 1, None), split="5,3,1", no_shuffle=True, padded_samples=True)
    assert found == [[0, 1, 2, 3, 4, 5, 0, 1], [6, 7, 8, 6], [9, 9, 9, 9]]


def test_files_that_are_missing_or_disagree_are_named(build, tmp_path):
    with pytest.raises(ValueError, match=r"b_packed_input_ids_document\.idx"):
        instructions.check_files([f"{tmp_path}/b"])
    with pytest.raises(ValueError, match="one prefix"):
        instructions.check_files(["0.5", "a", "0.5", "b"])
    with pytest.raises(ValueError, match="differ in their lengths"):
        build([(SHORT[0], SHORT[1][1:], SHORT[2])])
