"""The codec, on what a real model saves for backward."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from benchmarks.bench import NO_TARGET, Bench, Target, Work, once, times_as_fast
from benchmarks.results import OURS, SIZE, BenchmarkError
from conformance.compare import assert_identical, bits
from conformance.run.subject import whole_storage
from mindspeed_npu import compress, decompress

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 512
ZIPNN, ZSTD, COPY = "ZipNN", "zstd level 1", "copy"
# As `compress_activations`, which leaves smaller storages alone.
_LEAST_BYTES = 1024
_ROUNDS = 7


@dataclass(frozen=True)
class Codec:
    encode: Callable[[Tensor], Any]
    # Takes the code and the dtype.
    decode: Callable[[Any, torch.dtype], Tensor]
    nbytes: Callable[[Any], int] = len


def measure(bench: Bench) -> None:
    originals = [tensor.to(bench.device) for tensor in saved_activations(bench)]
    codecs = {OURS: Codec(compress, lambda code, _: decompress(code), lambda code: code.device_nbytes)}
    codecs |= _host_codecs(bench.threads) if bench.device.type == "cpu" else {}
    codecs[COPY] = Codec(torch.clone, lambda code, _: code.clone(), lambda code: code.nbytes)
    tensors = [tensor.clone() for tensor in originals]

    # ZipNN scrambles its input. Restoring it before every turn also gives all the same caches.
    def restore() -> None:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.copy_(original)

    def encode(codec: Codec) -> list[Any]:
        return [codec.encode(tensor) for tensor in tensors]

    def decode(name: str) -> None:
        for code, original in zip(codes[name], originals, strict=True):
            codecs[name].decode(code, original.dtype)

    codes = {}
    for name, codec in codecs.items():
        restore()
        codes[name] = encode(codec)
        for code, original in zip(codes[name], originals, strict=True):
            if not torch.equal(bits(decoded := codec.decode(code, original.dtype)), bits(original)):
                assert_identical(f"what {name} decoded", decoded, original)

    encoding = bench.race({name: Work(partial(encode, codec), restore) for name, codec in codecs.items()}, _ROUNDS)
    decoding = bench.race({name: Work(partial(decode, name)) for name in codecs}, _ROUNDS, warm=True)
    sizes = once(SIZE, {name: sum(map(codec.nbytes, codes[name])) for name, codec in codecs.items()})
    for case, readings, target in (
        ("Encode", encoding, times_as_fast(3)),
        ("Decode", decoding, times_as_fast(2)),
        ("Encoded", sizes, Target(1.04)),
    ):
        bench.record(case, readings, *(([ZIPNN], target) if ZIPNN in codecs else ([COPY], NO_TARGET)))
    bench.note(f"{len(originals)} storages, each coded alone and with statistics taken anew.")
    if ZIPNN not in codecs:
        bench.note("ZipNN and zstd run only on the CPU. The size is what stays on the device.")


def saved_activations(bench: Bench) -> list[Tensor]:
    """On the host."""
    return saved_by(*(_tiny_model() if bench.tiny else _pretrained_model()))


def saved_by(model: torch.nn.Module, inputs: Tensor) -> list[Tensor]:
    """Each float storage that a forward pass saves, whole and once, weights apart."""
    weights = {param.untyped_storage().data_ptr() for param in model.parameters()}
    saved: dict[int, Tensor] = {}

    def pack(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if tensor.is_floating_point() and storage.nbytes() >= _LEAST_BYTES and storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = whole_storage(tensor)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: torch.empty(0)):
        model(inputs)
    return list(saved.values())


def _pretrained_model() -> tuple[torch.nn.Module, Tensor]:
    transformers = import_module("transformers")
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16, use_cache=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    except OSError as error:
        raise BenchmarkError(f"{MODEL} must be downloaded from huggingface.co once, which failed: {error}") from None
    # A chapter of Python's own reference manual.
    return model.train(), tokenizer(topics["execmodel"], return_tensors="pt").input_ids[:, :TOKENS]


def _tiny_model() -> tuple[torch.nn.Module, Tensor]:
    return torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0).bfloat16(), torch.randn(64, 2, 64).bfloat16()


def _host_codecs(threads: int) -> dict[str, Codec]:
    import zstandard
    from zipnn import ZipNN

    # zstd returns bytes, which are only read.
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    zipnn = ZipNN(input_format="torch", threads=threads)
    # zstd's 0 is the calling thread alone. Higher levels are slower, and on floats no smaller.
    packer, unpacker = zstandard.ZstdCompressor(1, threads=threads if threads > 1 else 0), zstandard.ZstdDecompressor()
    return {
        ZIPNN: Codec(zipnn.compress, lambda code, _: zipnn.decompress(code)),
        ZSTD: Codec(
            lambda tensor: packer.compress(tensor.view(torch.uint8).numpy().data),
            lambda code, dtype: torch.frombuffer(unpacker.decompress(code), dtype=dtype),
        ),
    }
