"""Compiles a launch with no device and no driver, specialized as Triton would for its arguments."""

import os
import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

SECONDS = 300


class CompileError(Exception):
    pass


def for_sm90(launch):
    kernel, target = launch.kernel, GPUTarget("cuda", 90, 32)
    compiler = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
    bound = bind(*launch.arguments, **launch.constants)
    options, signature, constants, attributes = kernel._pack_args(compiler, launch.constants, *bound)
    try:
        return triton.compile(ASTSource(kernel, signature, constants, attributes), target, vars(options))
    except triton.CompilationError as error:
        raise CompileError(error) from error


def resources(compiled, folder):
    """Of a kernel for CUDA: a thread's registers as "REG", and the bytes that it spills as "STACK"."""
    (folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", folder / "kernel.cubin"]
    usage = subprocess.check_output(command, text=True, timeout=SECONDS)
    return {name: int(amount) for name, amount in re.findall(r"\b(REG|STACK):(\d+)", usage)}


def _ascend_source(launch, compiler):
    kernel = launch.kernel
    bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
    values, types, *_ = bind(*launch.arguments, **launch.constants)
    names = [param.name for param in kernel.params if not param.is_constexpr]
    signature = {name: "*i8" if kind == "none" else kind for name, kind in zip(names, types, strict=False)}
    attributes = compiler.get_attrs_descriptor(kernel.params, tuple(values.values()))
    constants = {
        param.name: value
        for param, value in zip(kernel.params, values.values(), strict=True)
        if param.is_constexpr or param.num in attributes.get_constants() or value is None
    }
    return ASTSource(kernel, signature, constants, attributes)


def for_ascend(launch, target, folder):
    """The optimized HIVM module. What follows it, `hivmc`, comes only with CANN."""
    is_950 = target.startswith("Ascend910_95")
    compiler = make_backend(GPUTarget("npu", target, 0))
    options = compiler.parse_options({"compile_on_910_95": is_950, "enable_select_analysis": is_950})
    stages, metadata, context = {}, dict(vars(options)), triton._C.libtriton.ir.context()
    compiler.add_stages(stages, options)
    triton._C.libtriton.ir.load_dialects(context)
    source = _ascend_source(launch, compiler)
    module = source.make_ir(options, compiler.get_codegen_implementation(), compiler.get_module_map(), context)
    folder.mkdir(exist_ok=True)
    (folder / "kernel.mlir").write_text(stages["ttadapter"](stages["ttir"](module, metadata), metadata))

    tools = Path(find_spec("ascendnpuir").origin).with_name("bin")
    switches = [f"--enable-{name}-compile=true" for name in ("hfusion", "hivm", "triton-kernel")]
    switches += [f"--enable-auto-multi-buffer={not is_950}", f"--target={target}", f"--save-temps={folder}"]
    # The compiler tries again with less ambition whenever it fails, as it always does where `hivmc` is missing. So the
    # first run is held to one attempt.
    for attempts in (["--enable-tuning-mode"], []):
        ended = subprocess.run(
            [tools / "bishengir-compile", "kernel.mlir", *switches, *attempts, "-o", "kernel"],
            cwd=folder,
            env={**os.environ, "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"},
            capture_output=True,
            text=True,
            timeout=SECONDS,
        )
        if (result := folder / "module.hivm.opt.mlir").exists():
            return result.read_text()
    raise CompileError(ended.stdout + ended.stderr)


def scalar_loops(hivm):
    """The accesses to single elements in loops that launch no vector instruction. A tile's own scalars are not such."""
    found, loops = [], []
    for line in hivm.splitlines():
        depth = len(line) - len(line.lstrip())
        while loops and depth <= loops[-1]["depth"]:
            loop = loops.pop()
            found += [] if loop["is_vector"] else loop["accesses"]
        if re.search(r"\bscf\.(for|while)\b|\} do \{", line):
            loops.append({"depth": depth, "is_vector": False, "accesses": []})
        elif loops and re.search(r"memref\.(load|store)", line):
            loops[-1]["accesses"].append(line.strip())
        elif re.search(r"\bcall @|hivm\.hir\.v", line):
            for loop in loops:
                loop["is_vector"] = True
    return found


def rough_arithmetic(ptx):
    """The names of the instructions that approximate, or flush subnormals to zero."""
    return set(re.findall(r"(\w+)(?:\.\w+)*\.(?:approx|full|ftz)\.", ptx))
