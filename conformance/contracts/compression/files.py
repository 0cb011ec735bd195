"""Writes docs/internals/compression-format.md with every freedom that it leaves, sharing no code with the packages."""

import random
import struct
import zlib
from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from conformance.strategies import FLOAT_DTYPES, float_dtypes, seeds, sizes


def sealed(body):
    return bytes(body) + struct.pack("<I", zlib.crc32(body))


def file_of(dtype, shape, segments, block_bits=9):
    header = struct.pack("<4sHBBI", b"MSLC", 1, FLOAT_DTYPES.index(dtype), block_bits, len(shape))
    return sealed(
        header + struct.pack(f"<{len(shape)}Q{len(segments)}I", *shape, *map(len, segments)) + b"".join(segments)
    )


def coded_segment(symbols, alphabets, filling=0):
    segment = b""
    for alphabet in alphabets:
        escape = len(alphabet)
        codes = [alphabet.index(symbol) if symbol in alphabet else escape for symbol in symbols]
        symbols = [symbol for symbol in symbols if symbol not in alphabet]
        codes += [filling & escape] * (-len(codes) % 64)
        segment += bytes([escape.bit_length(), *alphabet])
        for start in range(0, len(codes), 64):
            for bit in range(escape.bit_length()):
                word = sum((code >> bit & 1) << place for place, code in enumerate(codes[start : start + 64]))
                segment += struct.pack("<Q", word)
    return segment + b"\0" + bytes(symbols)


@dataclass(frozen=True)
class File:
    """Skewed symbols under arbitrary levels. A segment that these do not shorten is raw."""

    count: int
    dtype: torch.dtype = torch.bfloat16
    widths: tuple[int, ...] = (2, 1)
    block_bits: int = 9
    filling: int = 0
    seed: int = 0

    def make(self):
        """The file, and the tensor that it holds."""
        rng, segments, values = random.Random(self.seed), [], []
        for start in range(0, self.count, 2**self.block_bits):
            count = min(2**self.block_bits, self.count - start)
            planes = []
            for _ in range(self.dtype.itemsize):
                ranked = rng.sample(range(256), 256)
                rate = rng.choice([0.4, 1.0, 1.0, 1000.0])
                symbols = [ranked[min(255, int(rng.expovariate(rate)))] for _ in range(count)]
                # Alphabets that repeat symbols, and levels that nothing reaches, are legal too.
                alphabets = [
                    [ranked[level], *rng.choices(ranked[:20], k=2**width - 2)]
                    for level, width in enumerate(self.widths)
                ]
                forms = [bytes(symbols), coded_segment(symbols, alphabets, self.filling)]
                segments.append(bytes(symbols[:1]) if len(set(symbols)) == 1 else min(forms, key=len))
                planes.append(symbols)
            for exponent, leading, *rest in zip(*planes, strict=True):
                upper = (leading & 0x80) << 8 | exponent << 7 | leading & 0x7F
                values += [*reversed(rest), upper & 0xFF, upper >> 8]
        tensor = (
            torch.tensor(values, dtype=torch.uint8).view(self.dtype) if values else torch.empty(0, dtype=self.dtype)
        )
        return file_of(self.dtype, [self.count], segments, self.block_bits), tensor


def files(largest, smallest=0):
    widths = st.lists(st.integers(1, 7), min_size=1, max_size=8).map(tuple)
    block_bits = st.sampled_from([9, 10, 24])
    return st.builds(File, sizes(largest, smallest), float_dtypes(), widths, block_bits, st.integers(0, 127), seeds())
