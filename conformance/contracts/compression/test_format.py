"""The reader takes every legal file, and refuses every other with a ValueError."""

import struct
from dataclasses import dataclass

import pytest
import torch
from hypothesis import strategies as st

import mindspeed_ref
from conformance import tolerances
from conformance.compare import Mismatch, assert_identical, assert_same_error
from conformance.contract import contract
from conformance.contracts.compression.files import File, coded_segment, file_of, files, sealed
from conformance.contracts.compression.samples import AWKWARD, samples
from conformance.report.model import ABSENT

READER = ("compression", "Compressed", "decompress")
# The example of docs/internals/compression-format.md. Version 1 is promised for ever, so these bytes never change.
EXAMPLE = bytes.fromhex(
    "4d534c43 0100 00 10 01000000 1000000000000000 0d000000 01000000 017f0880000000000000 00807e 00 e1dbca98"
)


@pytest.fixture(autouse=True)
def _only_with_the_format(subject):
    """A codec whose buffers stay in the process, as the vendor's do, is judged by round trip and size alone."""
    kind = getattr(subject.impl, "Compressed", None)
    if not subject.is_ours and not hasattr(kind, "to_bytes") and not hasattr(kind, "from_bytes"):
        pytest.skip(f"{ABSENT}: Compressed.to_bytes, Compressed.from_bytes")


def read(package, data):
    return package.decompress(package.Compressed.from_bytes(data))


@contract(*READER, "compress", portable=True, cases=samples(40_000), always=AWKWARD[:5], examples=45)
def test_each_side_reads_the_others_bytes(subject, case):
    tensor = case.make()
    ours, theirs = subject.impl.compress(subject.place(tensor)).to_bytes(), mindspeed_ref.compress(tensor).to_bytes()
    assert isinstance(ours, bytes)
    assert len(ours) <= tolerances.CODEC_WORST_GROWTH * tensor.nbytes + tolerances.CODEC_HEADER_BYTES
    assert_identical(
        "read by the reference", mindspeed_ref.decompress(mindspeed_ref.Compressed.from_bytes(ours)), tensor
    )
    assert_identical(
        "written by the reference", subject.impl.decompress(subject.impl.Compressed.from_bytes(theirs)), tensor
    )


@contract(*READER, portable=True)
def test_the_documented_example_is_read(subject):
    expected = torch.tensor([1, 1, 1, 2, *[1] * 11, 0.5], dtype=torch.bfloat16)
    for package in (subject.impl, mindspeed_ref):
        assert_identical("the example", read(package, EXAMPLE), expected)


@contract(
    *READER,
    portable=True,
    cases=files(1500),
    always=[
        File(1025, torch.float32, (1,) * 8, filling=127),
        File(4000, widths=(7, 3), block_bits=24, filling=127),
        # Each width, on both sides of a whole group.
        *(File(2047 + w % 3, torch.float32, (w, 2), block_bits=12, filling=127, seed=w) for w in range(1, 8)),
    ],
    examples=45,
)
def test_any_legal_file_is_read(subject, case):
    data, tensor = case.make()
    for package in (subject.impl, mindspeed_ref):
        assert_identical(f"the tensor that {package.__name__} read", read(package, data), tensor)


@contract(*READER, ours=True)
def test_a_file_is_copied_and_written_back_as_it_was(subject):
    data, tensor = File(700).make()
    buffer = bytearray(data)
    compressed = subject.impl.Compressed.from_bytes(memoryview(buffer))
    buffer[:] = bytes(len(buffer))
    assert_identical("the tensor", subject.impl.decompress(compressed), tensor)
    assert_identical("the tensor written again", read(mindspeed_ref, compressed.to_bytes()), tensor)


@contract("compression", "Compressed")
def test_every_cut_and_every_flipped_bit_is_refused(subject):
    data, _ = File(100).make()
    flipped = (int.from_bytes(data, "little") ^ 1 << bit for bit in range(8 * len(data)))
    cut = (data[:length] for length in range(len(data)))
    for damaged in (*cut, data + b"\0", *(number.to_bytes(len(data), "little") for number in flipped)):
        with pytest.raises(ValueError, match=r"\bdata\b"):
            subject.impl.Compressed.from_bytes(damaged)


@contract("compression", "Compressed")
def test_only_bytes_are_read(subject):
    assert_same_error(subject, "data", lambda package: package.Compressed.from_bytes(64))


def with_field(offset, form, value):
    body = bytearray(EXAMPLE[:-4])
    struct.pack_into(form, body, offset, value)
    return sealed(body)


def with_segment(segment):
    return file_of(torch.bfloat16, [512], [segment, b"\0"])


SOUND = coded_segment([1] * 510 + [2, 3], [[1]])
# Each has a right checksum.
ILLEGAL = {
    "later version": with_field(4, "<H", 2),
    "unknown dtype": with_field(6, "<B", 3),
    "small blocks": with_field(7, "<B", 8),
    "large blocks": with_field(7, "<B", 25),
    "more axes than bytes": with_field(8, "<I", 2**32 - 1),
    "more values than blocks": with_field(12, "<Q", 2**62),
    "impossible shape": file_of(torch.bfloat16, [0, 2**63], []),
    "more factors than any shape has": file_of(torch.bfloat16, [2**64 - 1] * 100_000, []),
    "directory beyond the end": with_field(20, "<I", 14),
    "bytes after the segments": sealed(EXAMPLE[:-4] + b"\0"),
    "empty segment": with_segment(b""),
    "segment above its count": with_segment(b"\0" * 513),
    "missing literal": with_segment(SOUND[:-1]),
    "spare literal": with_segment(SOUND + b"\0"),
    "no end of levels": with_segment(SOUND[:-3]),
    "cut codes": with_segment(SOUND[:30]),
    "no levels": with_segment(b"\0" * 100),
    "width 8": file_of(torch.bfloat16, [512], [SOUND[:-3] + coded_segment([2, 3], [list(range(255))]), b"\0"]),
    "width 255": with_segment(b"\xff" + SOUND[1:]),
    "nine levels": with_segment(coded_segment([1] * 512, [[1]] * 9)),
}


@contract(*READER, portable=True)
@pytest.mark.parametrize("flaw", ILLEGAL)
def test_an_illegal_file_is_refused(subject, flaw):
    for package in (subject.impl, mindspeed_ref):
        with pytest.raises(ValueError, match=r"\b(data|compressed)\b"):
            read(package, ILLEGAL[flaw])


@dataclass(frozen=True)
class Damage:
    """Bytes that were overwritten before the checksum was taken."""

    file: File
    writes: tuple[tuple[int, int], ...]

    def make(self):
        body = bytearray(self.file.make()[0][:-4])
        for place, value in self.writes:
            body[place % len(body)] = value
        return sealed(body)


writes = st.lists(
    st.tuples(st.integers(0, 60) | st.integers(0, 2000), st.integers(0, 8) | st.integers(0, 255)), min_size=1
)
damages = st.builds(Damage, files(600, 100), writes.map(tuple))


def tensor_or_none(package, data):
    try:
        return read(package, data)
    except ValueError:
        return None


@contract(*READER, portable=True, cases=damages, examples=90)
def test_damage_under_a_right_checksum_is_judged_as_the_reference_judges_it(subject, case):
    data = case.make()
    actual, expected = tensor_or_none(subject.impl, data), tensor_or_none(mindspeed_ref, data)
    if expected is not None:
        assert_identical("what the damaged file holds", actual, expected)
    elif actual is not None:
        raise Mismatch("a file that the reference refuses was read")
