"""Text in `--data-path`, tokenized at start-up as MindSpeed-LLM's GeneralPretrainHandler does it."""

import csv
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from uuid import uuid4

import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from mindspeed_npu.megatron.data.nodes import differs_by_rank, on_each_node
from mindspeed_npu.megatron.data.tokenizer import PretrainedTokenizer
from mindspeed_npu.megatron.features import Options
from mindspeed_npu.megatron.flags.data import HUGGINGFACE
from mindspeed_npu.megatron.flags.idle import announce
from mindspeed_npu.megatron.protocols.config import Args

_PATHS = ("data_path", "train_data_path", "valid_data_path", "test_data_path")
_OF_ARROW = (".parquet", ".arrow")
_SUFFIXES = (".json", ".jsonl", ".txt", ".csv", *_OF_ARROW)
_TEXTS_AT_ONCE = 1024
_LONGEST_CSV_FIELD = 2**31 - 1


def raw_files(word: str) -> list[Path]:
    """What a word of `--data-path` names, if that is raw data. Of a folder, the files of its commonest format."""
    path = Path(word)
    if Path(f"{word}.idx").exists():
        return []
    files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    files = [file for file in files if file.suffix in _SUFFIXES and file.is_file()]
    commonest = Counter(file.suffix for file in files).most_common(1)
    return [file for file in files if file.suffix == commonest[0][0]]


def check(options: Options, args: Args) -> None:
    for word in (word for name in _PATHS for word in getattr(args, name) or ()):
        if not (files := raw_files(word)):
            continue
        if options.is_instruction_dataset or options.handler_name not in ("", "GeneralPretrainHandler"):
            raise ValueError(
                f"{word} is raw data, and mindspeed_npu has neither MindSpeed-LLM's prompt templates nor its "
                f"{options.handler_name or 'instruction handlers'}. Run its preprocess_data.py with --input {word}, "
                "--output-prefix PREFIX and this job's flags of data and tokenizer. Then give --data-path PREFIX, "
                "or for pretraining PREFIX_text_document"
            )
        if args.tokenizer_type != HUGGINGFACE:
            raise ValueError(f"{word} is raw data, which needs --tokenizer-type {HUGGINGFACE}")
        if files[0].suffix in _OF_ARROW and not find_spec("pyarrow"):
            raise ImportError(f"reading {files[0]} needs pyarrow: pip install pyarrow")


def tokenize_paths(options: Options, args: Args, get_tokenizer: Callable[[], PretrainedTokenizer]) -> None:
    """Replaces raw data in `args` by indexed datasets. Every rank calls it."""
    lists = [getattr(args, name) or [] for name in _PATHS]
    found = [(words, place, files) for words in lists for place, word in enumerate(words) if (files := raw_files(word))]
    if differs_by_rank(len(found)):
        raise ValueError("--data-path names raw data that only some nodes have: put it on every node")
    for words, place, files in found:
        word, words[place] = words[place], _prefix(options, args, Path(words[place]), files, get_tokenizer())
        on_each_node(partial(_write, options, get_tokenizer(), files, words[place]), f"tokenize {word}")
        announce(f"mindspeed_npu: {word} is tokenized in {words[place]}")


def _prefix(options: Options, args: Args, path: Path, files: list[Path], tokenizer: PretrainedTokenizer) -> str:
    """Named by all that went into it, so that it is made once, and replaces nothing of the user's."""
    folder = Path(args.data_cache_path or (path if path.is_dir() else path.parent))
    of_tokenizer = sorted(Path(options.tokenizer_name_or_path or "").glob("tokenizer*"))
    sources = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files + of_tokenizer]
    settings = options.tokenizer_not_use_fast, options.append_eod, tokenizer.eod, tokenizer.vocab_size
    digest = hashlib.sha256(repr((sources, settings, tokenizer.unique_identifiers)).encode()).hexdigest()[:12]
    return f"{options.output_prefix or folder / path.stem}_{options.json_keys}_document_{digest}"


def _write(options: Options, tokenizer: PretrainedTokenizer, files: list[Path], prefix: str) -> None:
    if Path(f"{prefix}.idx").exists():
        return
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    # Jobs may start together, or be killed. The index appears last, and whole.
    drafts = {suffix: Path(f"{prefix}{suffix}.{uuid4().hex}") for suffix in (".bin", ".idx")}
    end = [tokenizer.eod] if options.append_eod else []
    texts = (text for file in files for text in _texts(file, options.json_keys) if text)
    builder = IndexedDatasetBuilder(str(drafts[".bin"]))
    try:
        while some := list(islice(texts, _TEXTS_AT_ONCE)):
            for ids in tokenizer.tokenize_all(some):
                builder.add_item(torch.tensor(ids + end, dtype=torch.int32))
                builder.end_document()
        if not builder.sequence_lengths:
            raise ValueError(f"there is no text in {', '.join(map(str, files))}")
        builder.finalize(str(drafts[".idx"]))
        for suffix, draft in drafts.items():
            draft.replace(prefix + suffix)
    finally:
        builder.data_file.close()
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _texts(file: Path, key: str) -> Iterator[str]:
    done = 0
    try:
        for record in _records(file):
            if not (isinstance(record, dict) and isinstance(record.get(key), str)):
                raise ValueError(f"it has no text under {key!r} (--json-keys)")
            yield record[key]
            done += 1
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: {error}") from error
    except (ValueError, RecursionError, csv.Error) as error:
        raise ValueError(f"{file}, record {done + 1}: {error}") from error


def _records(file: Path) -> Iterator[object]:
    if file.suffix in _OF_ARROW:
        if file.suffix == ".parquet":
            batches = import_module("pyarrow.parquet").ParquetFile(file).iter_batches(_TEXTS_AT_ONCE)
        else:
            batches = import_module("pyarrow.ipc").open_stream(str(file))
        yield from (record for batch in batches for record in batch.to_pylist())
        return
    with file.open(encoding="utf-8-sig") as lines:
        if file.suffix == ".txt":
            yield from ({"text": line.removesuffix("\n")} for line in lines)
        elif file.suffix == ".csv":
            csv.field_size_limit(_LONGEST_CSV_FIELD)
            yield from csv.DictReader(lines)
        else:
            for line in filter(str.strip, lines):
                # Under either suffix, people keep both one list and a record on each line.
                yield from json.loads(line + lines.read()) if line.lstrip().startswith("[") else [json.loads(line)]
