"""Each family of CPUs has its own code for a few steps. Here each is run, or for another architecture modelled."""

import ctypes
from functools import cache

import numpy as np
import pytest
from llvmlite import binding, ir

from mindspeed_npu.backends.codec.cpu import instructions
from mindspeed_npu.backends.codec.cpu.instructions import BYTE, GROUP, INT, WORD, Avx2, Avx512, Generic, Neon, Ssse3

FEATURES = {Ssse3: "+ssse3", Avx2: "+ssse3,+avx2", Avx512: "+ssse3,+avx2,+avx512bw,+avx512vbmi,+avx512vbmi2"}


class ModelledNeon(Neon):
    """Arm's two instructions, as its manual defines them."""

    def call(self, name, *args):
        if "tbl1" in name:
            return Generic.shuffle(self, *args)
        if "addp" in name:
            return self.builder.add(*(self.pick(args[0], range(start, 32, 2), args[1]) for start in (0, 1)))
        return super().call(name, *args)


class ModelledAvx512(Avx512):
    """Its three instructions, as Intel's manual defines them."""

    def call(self, name, *args):
        builder, lanes = self.builder, [INT(lane) for lane in range(64)]
        take, put = builder.extract_element, builder.insert_element
        if name == "llvm.x86.avx512.permvar.qi.512":
            (result, indices), table = args, args[0]
            for lane in lanes:
                result = put(result, take(table, builder.and_(take(indices, lane), BYTE(63))), lane)
            return result
        compresses = {"llvm.x86.avx512.mask.compress.v64i8": True, "llvm.x86.avx512.mask.expand.v64i8": False}[name]
        (source, result, flags), chosen_so_far = args, INT(0)
        for lane in lanes:
            read, written = (lane, chosen_so_far) if compresses else (chosen_so_far, lane)
            flag = take(flags, lane)
            result = put(result, builder.select(flag, take(source, read), take(result, written)), written)
            chosen_so_far = builder.add(chosen_so_far, builder.zext(flag, INT))
        return result


def steps(family):
    """A function of (group, word, table, lowest, highest, out) that writes each step's result to a row of `out`."""
    module, pointer = ir.Module(), BYTE.as_pointer()
    kind = ir.FunctionType(ir.VoidType(), [pointer, WORD, pointer, WORD, WORD, pointer])
    function = ir.Function(module, kind, "steps")
    builder = ir.IRBuilder(function.append_basic_block())
    cpu, (source, word, table, lowest, highest, out) = family(builder), function.args
    group, rows = cpu.load(source, GROUP), [builder.gep(out, [WORD(64 * row)]) for row in range(5)]
    cpu.prefetch(word)
    cpu.store(rows[0], builder.zext(cpu.flags_of(word), GROUP))
    cpu.store(rows[1], cpu.word_of(builder.icmp_unsigned("<", group, cpu.repeat(BYTE(100)))))
    cpu.store(rows[2], cpu.load_chosen(table, group, word))
    cpu.store(rows[3], cpu.look_up(table, lowest, highest, group, cpu.repeat(BYTE(7))))
    cpu.store_chosen(rows[4], group, word)
    builder.ret_void()
    return binding.parse_assembly(str(module))


def machine(triple, features=""):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(features=features, jit=True)


@cache
def engine(family):
    needed, triple = FEATURES.get(family, ""), binding.get_process_triple()
    present = binding.get_host_cpu_features()
    runs = triple.startswith("aarch64") if family is Neon else all(present.get(f[1:]) for f in needed.split(",") if f)
    if not runs:
        pytest.skip(f"this CPU lacks {family.__name__}")
    result = binding.create_mcjit_compiler(steps(family), machine(triple, needed))
    result.finalize_object()
    return result


@pytest.mark.parametrize("family", [Generic, Ssse3, Avx2, Avx512, Neon, ModelledAvx512, ModelledNeon])
def test_every_step_does_what_numpy_does(family):
    kind = ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * 6)
    run, rng = kind(engine(family).get_function_address("steps")), np.random.default_rng(0)
    # Every byte of a word, in every place.
    words = [np.roll(np.arange(256, dtype=np.uint8), shift)[::32].copy() for shift in range(256)]
    for word in [*words, *rng.integers(0, 256, (200, 8), np.uint8), np.zeros(8, np.uint8), np.full(8, 255, np.uint8)]:
        group, (lowest, highest) = rng.integers(0, 256, 64, np.uint8), sorted(rng.integers(0, 256, 2).tolist())
        table, out = np.full(256, 7, np.uint8), np.zeros((6, 64), np.uint8)
        table[lowest : highest + 1] = rng.integers(0, 256, highest + 1 - lowest)
        run(group.ctypes.data, int(word.view(np.uint64)[0]), table.ctypes.data, lowest, highest, out.ctypes.data)

        chosen, filled = np.unpackbits(word, bitorder="little").astype(bool), group.copy()
        filled[chosen] = table[: chosen.sum()]
        np.testing.assert_array_equal(out[0], chosen)
        np.testing.assert_array_equal(out[1, :8], np.packbits(group < 100, bitorder="little"))
        np.testing.assert_array_equal(out[2], filled)
        np.testing.assert_array_equal(out[3], table[group])
        np.testing.assert_array_equal(out[4, : chosen.sum()], group[chosen])
        assert not out[5].any()


@pytest.mark.parametrize(
    ("family", "architecture", "least"),
    [
        (Neon, "aarch64", {"tbl": 8 + 8 + 4, "addp": 4, "cnt": 1}),
        (Ssse3, "x86_64", {"pshufb": 8 + 8 + 4}),
        (Avx2, "x86_64", {"vpshufb": 8 + 8 + 2}),
        (Avx512, "x86_64", {"vpermb": 1, "vpcompressb": 1, "vpexpandb": 1}),
    ],
)
def test_the_steps_compile_to_the_familys_vector_instructions(family, architecture, least):
    try:
        target = machine(f"{architecture}-unknown-linux-gnu", FEATURES.get(family, "+neon"))
    except RuntimeError:
        pytest.skip(f"this llvmlite has no target {architecture}")
    assembly = target.emit_assembly(steps(family))
    assert [name for name, count in least.items() if assembly.count(f"\t{name}\t") < count] == []
    assert "llvm." not in assembly  # a misspelt intrinsic would become a call


@pytest.mark.parametrize(
    ("triple", "features", "family"),
    [
        ("x86_64-unknown-linux-gnu", "", Generic),
        ("x86_64-unknown-linux-gnu", "-ssse3,-avx2", Generic),
        ("x86_64-unknown-linux-gnu", "+avx2,+avx512bw,+avx512vbmi,-avx512vbmi2", Avx2),
        *(("x86_64-unknown-linux-gnu", features, family) for family, features in FEATURES.items()),
        ("aarch64-unknown-linux-gnu", "", Neon),
        ("arm64-apple-darwin", "", Neon),
    ],
)
def test_a_cpu_gets_only_instructions_that_it_has(triple, features, family):
    assert instructions.instructions_for(triple, features) is family
