"""The tokenizer, and raw text in `--data-path`."""

import json
from argparse import Namespace
from unittest import mock

import pytest
from megatron.core.datasets.indexed_dataset import IndexedDataset

from mindspeed_npu.megatron import active
from mindspeed_npu.megatron.data import raw, tokenizer
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.data import DataFlags

pytestmark = pytest.mark.depth("default")

WORDS = ["<end>", "<|im_end|>", "a", "b", "é", "?"]
PATHS = dict.fromkeys(("train_data_path", "valid_data_path", "test_data_path", "data_cache_path"))


@pytest.fixture
def folder(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(tmp_path / "tokenizer")
    return tmp_path / "tokenizer"


def build(folder, **given):
    options = Options(tokenizer_name_or_path=str(folder), **given)
    sizes = {"make_vocab_size_divisible_by": 2, "tensor_model_parallel_size": 2, "padded_vocab_size": None}
    args = Namespace(tokenizer_type="PretrainedFromHF", vocab_extra_ids=0, **sizes)
    DataFlags.configure(options, args)
    with mock.patch.object(active, "_options", options):
        return tokenizer.building(None)(args), args.padded_vocab_size


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (0, 0, 6, 8)),
        ({"padded_vocab_size": 20, "tokenizer_not_use_fast": True}, (0, 0, 6, 20)),
        ({"prompt_type": "qwen3"}, (1, 1, 6, 8)),
        ({"prompt_type": "llama3"}, (6, 6, 7, 8)),
        ({"prompt_type": "glm4"}, (0, 0, 8, 8)),
    ],
)
def test_the_template_decides_the_end_token_and_may_add_words(folder, given, expected):
    built, rows = build(folder, **given)
    assert (built.eod, built.pad, built.vocab_size, rows) == expected
    assert built.detokenize(built.tokenize("a b")) == "a b"


def test_a_tokenizers_own_code_runs_only_if_the_user_asks(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ran = tmp_path / "ran"
    (folder / "own.py").write_text(
        f"import transformers\nopen({str(ran)!r}, 'w').close()\nclass Own(transformers.PreTrainedTokenizerFast): ..."
    )
    with pytest.raises(ValueError, match="--trust-remote-code"):
        build(folder)
    assert not ran.exists()
    assert type(build(folder, trust_remote_code=True)[0].tokenizer).__name__ == "Own"


def test_a_path_without_a_tokenizer_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"--tokenizer-name-or-path .*absent gives no tokenizer"):
        build(tmp_path / "absent")


def tokenized(folder, path, **given):
    options = Options(tokenizer_name_or_path=str(folder), **given)
    args = Namespace(data_path=[str(path)], tokenizer_type="PretrainedFromHF", **PATHS)
    raw.check(options, args)
    raw.tokenize_paths(options, args, lambda: tokenizer.PretrainedTokenizer(options))
    dataset = IndexedDataset(args.data_path[0])
    return [dataset[number].tolist() for number in range(len(dataset))]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.jsonl", '{"text": "a b"}\n\n{"text": ""}\n{"id": 1, "text": "é"}'),
        ("x.json", '{"text": "a b"}\n{"text": "\\u00e9"}\n'),
        ("x.json", '\n [\n{"text": "a b"},\n{"text": "é"}]\n'),
        ("x.txt", "a b\n\né\n"),
        ("x.csv", 'text,id\n"a\nb",1\né,2\n'),
    ],
)
def test_raw_text_reads_the_same_however_it_was_saved(folder, tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    assert tokenized(folder, tmp_path / name) == [[2, 3], [4]]
    (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
    assert tokenized(folder, tmp_path / name, append_eod=True) == [[2, 3, 0], [4, 0]]


def test_a_folder_is_tokenized_once_and_again_when_it_changes(folder, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    for name, text in {"2.jsonl": '{"body": "b"}', "1.jsonl": '{"body": "a"}', "README.txt": "a a"}.items():
        (data / name).write_text(text)
    assert tokenized(folder, data, json_keys="body") == [[2], [3]]
    with mock.patch.object(raw, "IndexedDatasetBuilder", None):
        assert tokenized(folder, data, json_keys="body") == [[2], [3]]
    (data / "1.jsonl").write_text('{"body": "a b"}')
    assert tokenized(folder, data, json_keys="body") == [[2, 3], [3]]


@pytest.mark.parametrize(
    ("content", "given", "message"),
    [
        (b'{"text": "a"}\n{"body": "a"}', {}, "x.jsonl, record 2: it has no text under 'text'"),
        (b'{"text": "a"}\n{"text": ', {}, "x.jsonl, record 2"),
        (b"[" * 100_000, {}, "x.jsonl, record 1"),
        ('{"text": "a"}'.encode("utf-16"), {}, "x.jsonl is not UTF-8"),
        (b"", {}, "no text in"),
        (b"", {"is_instruction_dataset": True}, "x.jsonl is raw data.*preprocess_data.py"),
        (b"", {"handler_name": "AlpacaPretrainHandler"}, "AlpacaPretrainHandler.*preprocess_data.py"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_raw_data_that_cannot_be_read_is_named_and_leaves_nothing(folder, tmp_path, content, given, message):
    (tmp_path / "x.jsonl").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        tokenized(folder, tmp_path / "x.jsonl", **given)
    assert {path.name for path in tmp_path.iterdir()} == {"x.jsonl", "tokenizer"}
