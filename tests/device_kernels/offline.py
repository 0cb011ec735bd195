"""Compiles the kernels with no device and no driver, for the arguments that the backend really launches them with."""

import os
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.runtime.jit import mangle_type

from mindspeed_npu.backends.masters import AdamWStep, triton_kernels
from mindspeed_npu.backends.masters import triton as backend

KERNELS = ("split", "merge", "adamw, fp32 gradient", "adamw, bf16 gradient")
SECONDS = 300


class CompileError(Exception):
    pass


@dataclass(frozen=True)
class Launch:
    kernel: triton.JITFunction
    signature: dict
    constants: dict


def launch_of(name, count=5000, tile=backend.TILE):
    """The tensors have a size and a dtype, but one element of memory."""

    def tensor(dtype):
        return torch.empty(1, dtype=dtype).expand(count)

    kernel_name, floats = name.partition(",")[0], tensor(torch.float32)
    parts = (tensor(torch.bfloat16), tensor(torch.int16), tensor(torch.int16))
    grad, step = parts[0] if "bf16" in name else floats, AdamWStep(1, 1e-3, 0.9, 0.999, 1e-8, 0.01)
    arguments = {"split": (floats, *parts), "merge": (*parts, floats), "adamw": (*parts, grad, floats, floats, step)}
    kernel, recorder = getattr(triton_kernels, kernel_name), mock.Mock()
    with mock.patch.object(triton_kernels, kernel_name, defaultdict(lambda: recorder)):
        getattr(backend, kernel_name)(*arguments[kernel_name])
    given = dict(zip(kernel.arg_names, recorder.call_args.args, strict=False))
    # Triton compiles an integer of 1 into the kernel.
    constants = {"TILE": tile, **({"count": 1} if count == 1 else {})}
    return Launch(kernel, {key: mangle_type(value) for key, value in given.items() if key not in constants}, constants)


def for_sm90(launch):
    signature = {name: launch.signature.get(name, "constexpr") for name in launch.kernel.arg_names}
    source = ASTSource(launch.kernel, signature, launch.constants)
    try:
        return triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": backend.WARPS}).asm
    except triton.CompilationError as error:
        raise CompileError(error) from error


def for_ascend(launch, target, folder):
    """The optimized HIVM module. What follows it, `hivmc`, comes only with CANN."""
    is_950 = target.startswith("Ascend910_95")
    compiler = make_backend(GPUTarget("npu", target, 0))
    options = compiler.parse_options({"compile_on_910_95": is_950, "enable_select_analysis": is_950})
    stages, metadata, context = {}, dict(vars(options)), triton._C.libtriton.ir.context()
    compiler.add_stages(stages, options)
    triton._C.libtriton.ir.load_dialects(context)
    source = ASTSource(launch.kernel, launch.signature, launch.constants)
    module = source.make_ir(options, compiler.get_codegen_implementation(), compiler.get_module_map(), context)
    (folder / "kernel.mlir").write_text(stages["ttadapter"](stages["ttir"](module, metadata), metadata))

    tools = Path(find_spec("ascendnpuir").origin).with_name("bin")
    switches = [f"--enable-{name}-compile=true" for name in ("hfusion", "hivm", "triton-kernel")]
    switches += [f"--enable-auto-multi-buffer={not is_950}", f"--target={target}", f"--save-temps={folder}"]
    ended = subprocess.run(
        [tools / "bishengir-compile", "kernel.mlir", *switches, "-o", "kernel"],
        cwd=folder,
        env={**os.environ, "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=SECONDS,
    )
    # The status says nothing, since it is 1 wherever `hivmc` is missing.
    if not (result := folder / "module.hivm.opt.mlir").exists():
        raise CompileError(ended.stdout + ended.stderr)
    return result.read_text()
