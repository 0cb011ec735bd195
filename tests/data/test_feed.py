"""What each rank's model gets, from Megatron's own datasets and a script of the shape of its pretrain_gpt.py."""

import os
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron.core.pipeline_parallel.schedules import forward_backward_no_pipelining
from torch.utils.data import DataLoader

from conformance.training import Layout, Model, Run, enable, transformer_config, use_layout
from mindspeed_npu.megatron import data, versions
from mindspeed_npu.megatron.data import nodes, raw, sft
from mindspeed_npu.megatron.data.feed import Feed
from mindspeed_npu.megatron.features import Options

pytestmark = pytest.mark.depth("default")

END, WORDS, SEQUENCE = 1, 50, 12


def write_documents(prefix):
    """A token is 10 more than its place in its document. The last document is padded before its end."""
    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for ids in (*(range(10, 10 + length) for length in (1, 2, 3, 5, 8, 13)), [10, 11, WORDS]):
        builder.add_item(torch.tensor([*ids, END]))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")


def datasets(counts, prefix, cache=None, is_built=lambda: True, **settings):
    tokenizer = SimpleNamespace(eod=END, pad=END, vocab_size=WORDS, unique_identifiers={})
    plain = {"reset_position_ids": False, "reset_attention_mask": False, "eod_mask_loss": False}
    if not versions.is_0_12():
        plain["allow_ambiguous_pad_tokens"] = True
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=SEQUENCE,
        blend=([prefix], None),
        split="1,0,0",
        path_to_cache=cache,
        tokenizer=tokenizer,
        **plain | settings,
    )
    return BlendedMegatronDatasetBuilder(GPTDataset, counts, is_built, config).build()


class Recorder(torch.nn.Module):
    def forward(self, tokens, position_ids, attention_mask=None, loss_mask=None):
        return tokens, position_ids, attention_mask, loss_mask


def feed_packed(subject, prefix, layout):
    enable(subject)
    use_layout(layout)
    reads = parallel_state.get_tensor_model_parallel_rank() == 0 and (
        parallel_state.is_pipeline_first_stage() or parallel_state.is_pipeline_last_stage()
    )

    def forward_step(batches, model):
        if not reads:
            return model(None, None, attention_mask=None)
        batch = next(batches)
        assert "attention_mask" not in batch
        return model(batch["tokens"], batch["position_ids"], None, batch["loss_mask"])

    args = Namespace(tokenizer_type="PretrainedFromHF", create_attention_mask_in_dataloader=True)
    loop = SimpleNamespace(get_args=lambda: args)
    feed = Feed(
        lambda counts: datasets(counts, prefix, None, lambda: reads, reset_attention_mask=True), forward_step, loop
    )
    batches = iter(DataLoader(feed([6, 0, 0])[0], 2))
    assert not args.create_attention_mask_in_dataloader

    dense = datasets([6, 0, 0], prefix, reset_attention_mask=True)[0]
    for _, stock in zip(range(3), DataLoader(dense, 2), strict=False):
        tokens, positions, documents, loss_mask = feed.forward_step(batches, Recorder())
        assert documents.is_cpu
        assert torch.equal(~(documents[:, :, None] == documents[:, None]).tril(), stock["attention_mask"][:, 0])
        if reads:
            is_filler = stock["tokens"] == WORDS
            assert torch.equal(tokens, stock["tokens"] * ~is_filler)
            assert torch.equal(positions, stock["position_ids"])
            assert torch.equal(loss_mask, stock["loss_mask"] * ~is_filler * (stock["labels"] != WORDS))

    enable(subject, fix_sub_seq_length=5)
    documents = feed.forward_step(iter(DataLoader(feed([6, 0, 0])[0])), Recorder())[2]
    assert documents.tolist() == [[0] * 5 + [1] * 5 + [2] * 2]

    bypassing = Feed(lambda counts: datasets(counts, prefix, reset_attention_mask=True), lambda *_: None, loop)
    with pytest.raises(RuntimeError, match="calls the model"):
        bypassing.forward_step(iter(DataLoader(bypassing([6, 0, 0])[0])), Recorder())


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", [Layout(pp=4), Layout(tp=2, cp=2)], ids=repr)
def test_every_rank_gets_the_documents_that_megatrons_dense_mask_shows(ranks, tmp_path, layout):
    write_documents(tmp_path / "text")
    ranks.run(feed_packed, str(tmp_path / "text"), layout)


def test_a_pad_token_masks_the_loss_in_its_own_sample_alone(tmp_path):
    write_documents(tmp_path / "text")
    dataset = datasets([6, 0, 0], str(tmp_path / "text"))[0]
    samples = [data.keeping_loss_mask(GPTDataset.__getitem__)(dataset, number) for number in range(6)]
    assert not all(sample["loss_mask"].all() for sample in samples)
    assert all(torch.equal(sample["loss_mask"].bool(), sample["labels"] != 0) for sample in samples)


def build_on_two_nodes(subject, folder):
    node, place = divmod(dist.get_rank(), 2)
    enable(subject, no_shared_storage=True)
    use_layout(Layout())
    loop = SimpleNamespace(get_args=Namespace)
    with mock.patch.dict(os.environ, LOCAL_RANK=str(place)):
        feed = Feed(lambda counts: datasets(counts, f"{folder}/text", f"{folder}/disk-{node}"), None, loop)
        assert len(feed([6, 0, 0])[0]) >= 6

        def fail_on_the_second():
            Path(folder, f"ran-{dist.get_rank()}").touch()
            if node:
                raise OSError("full")

        error, message = (OSError, "full") if (node, place) == (1, 0) else (RuntimeError, "rank 2 could not write")
        with pytest.raises(error, match=message):
            nodes.on_each_node(fail_on_the_second, "write")

    paths = dict.fromkeys(("train_data_path", "valid_data_path", "test_data_path"))
    with pytest.raises(ValueError, match="only some nodes have"):
        raw.tokenize_paths(Options(), Namespace(data_path=[f"{folder}/on-{node}.txt"], **paths), None)


@pytest.mark.ranks(4)
def test_each_node_builds_its_own_indexes_and_one_failure_stops_all(ranks, tmp_path):
    write_documents(tmp_path / "text")
    (tmp_path / "on-0.txt").touch()
    ranks.run(build_on_two_nodes, str(tmp_path))
    assert {path.name for path in tmp_path.glob("ran-*")} == {"ran-0", "ran-2"}


class Scaled(torch.nn.Module):
    """Its loss is a weight times the label."""

    model_type = None

    def __init__(self, config, device):
        super().__init__()
        self.config, self.weight = config, torch.nn.Parameter(torch.ones((), device=device))

    def set_input_tensor(self, tensor): ...

    def forward(self, tokens, position_ids, attention_mask, labels, loss_mask):
        assert attention_mask.tolist() == [[1] * 4 + [2] * 4]
        assert torch.equal(tokens, position_ids)
        return self.weight * labels


def tune(subject, cp, per_token):
    enable(subject)
    use_layout(Layout(cp=cp))
    config = transformer_config(Run(model=Model(config={"calculate_per_token_loss": per_token}), layout=Layout(cp=cp)))
    counts = []
    config.finalize_model_grads_func = lambda models, count=None, **_: counts.append(count)
    places = torch.arange(8)[None]
    same = {"tokens": places, "position_ids": places, "labels": places, "documents": places // 4 + 1}
    # At CP 2, rank 0 has places 0, 1, 6 and 7: one of the first answer's four tokens, and none of the second's two.
    masks = torch.tensor([[[0, 0, 0, 1, 1, 1, 1, 0]], [[0, 0, 1, 1, 0, 0, 0, 0]]]).float()
    model = Scaled(config, subject.device)
    reports = forward_backward_no_pipelining(
        forward_step_func=lambda *given: sft.forward_step(per_token, *given),
        data_iterator=({**same, "loss_mask": mask} for mask in masks),
        model=model,
        num_microbatches=2,
        seq_length=8,
        micro_batch_size=1,
    )

    def over_ranks(value):
        dist.all_reduce(total := value.float().to(subject.device))
        return total.cpu()

    # As the loop and its gradient reduction go on. 0.12 reduces no report, and adds counts only over DP.
    total, weight = over_ranks(sum(torch.stack(list(report["lm loss"])) for report in reports))
    divisor = over_ranks(counts[0]) / (cp if versions.is_0_12() else 1) if per_token else 2
    expected = (18 + 5) / 6 if per_token else (18 / 4 + 5 / 2) / 2
    assert float(total / weight) == float(over_ranks(model.weight.grad) / divisor) == pytest.approx(expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("cp", [1, 2])
def test_the_tuning_loss_does_not_depend_on_which_rank_holds_the_answers(ranks, cp, per_token):
    ranks.run(tune, cp, per_token)
