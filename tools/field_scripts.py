"""Trains MindSpeed-LLM's launch scripts, shrunk, in Megatron-LM's own pretrain_gpt.py after our one import.

Only sizes, paths, step counts and the learning rate change. Each script makes its starting weights, trains on Python's
manual, and resumes from the middle. For the emulated NPU, put `mindspeed-verify emulate --` in front.
"""

import argparse
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean

from conformance.job.launch import read_launch
from conformance.job.shell.unresolved import assumed
from mindspeed_npu.megatron.command_line import flags_in

Flags = dict[str, list[str]]

SCRIPTS = (
    "qwen3/pretrain_qwen3_8b_4K_ptd.sh",
    "qwen3_moe/pretrain_qwen3_30b_a3b_4K_ptd.sh",
    "deepseek3/pretrain_deepseek3_671b_4k_ptd.sh",
    "qwen3/tune_qwen3_32b_256K_full_pack_A3_ptd.sh",
)
VOCABULARY, SEQUENCE, SECONDS = 512, 64, 1800
END_OF_TEXT, END_OF_TURN = "<|endoftext|>", "<|im_end|>"
# The most that a flag keeps of its value.
SIZES = f"""
    --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --context-parallel-size 2
    --expert-model-parallel-size 2 --expert-tensor-parallel-size 2
    --num-layers 4 --num-layers-per-virtual-pipeline-stage 1 --first-k-dense-replace 1 --recompute-num-layers 1
    --hidden-size 64 --ffn-hidden-size 128 --num-attention-heads 8 --num-query-groups 4 --kv-channels 16
    --q-lora-rank 32 --kv-lora-rank 32 --qk-head-dim 16 --qk-pos-emb-head-dim 8 --v-head-dim 16
    --num-experts 8 --moe-router-topk 2 --moe-router-num-groups 2 --moe-router-group-topk 1
    --moe-ffn-hidden-size 32 --moe-intermediate-size 32 --moe-shared-expert-intermediate-size 32
    --vocab-size {VOCABULARY} --padded-vocab-size {VOCABULARY} --seq-length {SEQUENCE} --global-batch-size 4
    --lr-warmup-iters 2 --num-workers 2 --eval-iters 1 --log-interval 1
"""
LAYERS = {"--noop-layers": ["3"], "--num-layer-list": ["1,3"]}

ENTRY = """
import mindspeed_npu.megatron_adaptor
import runpy; runpy.run_path({program!r}, run_name="__main__")
"""
# The real launcher. It takes over a store that is already open in its process, and this one is on loopback alone.
LAUNCHER = """
import socket, sys, torch.distributed.{0}
listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
store = torch.distributed.TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
torch.distributed.{0}.main(["--master-addr", host, "--master-port", str(port), *sys.argv[1:]])
"""


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("megatron_lm", type=Path, help="a checkout of core_v0.12.1, or later")
    parser.add_argument("mindspeed_llm", type=Path, help="a checkout, of which only the scripts are read")
    parser.add_argument("--script", action="append", help=f"under examples/mcore (default: {', '.join(SCRIPTS)})")
    parser.add_argument("--steps", type=int, default=20, choices=range(8, 1001), metavar="8..1000")
    parser.add_argument("--folder", type=Path, help="keeps the data, checkpoints and logs (default: a new one)")
    options = parser.parse_args(arguments)
    program = options.megatron_lm.resolve() / "pretrain_gpt.py"
    scripts = [options.mindspeed_llm / "examples/mcore" / name for name in options.script or SCRIPTS]
    if missing := [str(path) for path in (program, *scripts) if not path.is_file()]:
        parser.error(f"there is no {', '.join(missing)}")
    folder = (options.folder or Path(tempfile.mkdtemp(prefix="field-"))).resolve()
    write_data(folder)
    (folder / "entry.py").write_text(ENTRY.format(program=str(program)))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(program.parent), os.environ.get("PYTHONPATH")]))
    failures = 0
    for script in scripts:
        try:
            print(f"{script.name}: {train(script, folder, options.steps)}", flush=True)
        except RuntimeError as error:
            print(f"{script.name}: FAILED: {error}", flush=True)
            failures += 1
    return int(failures > 0)


def write_data(folder: Path) -> None:
    """A tokenizer, raw text, and conversations whose prompt is a paragraph's first words, loose and packed."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    texts = [" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n")]
    texts = [text for text in dict.fromkeys(texts) if len(text) > 40]
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(texts, VOCABULARY, show_progress=False, special_tokens=[END_OF_TEXT, END_OF_TURN])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, eos_token=END_OF_TEXT, pad_token=END_OF_TEXT
    )
    tokenizer.save_pretrained(folder / "tokenizer")
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text + END_OF_TEXT}) + "\n" for text in texts))

    end = [trained.token_to_id(END_OF_TURN)]
    talks = [trained.encode(text).ids[: 10 + number % 20] + end for number, text in enumerate(texts)]
    loose = [(talk, [-100] * 4 + talk[4:], [1] * len(talk)) for talk in talks]
    packed = []
    for first, second in zip(loose[::2], loose[1::2], strict=False):
        rest = SEQUENCE - len(first[0]) - len(second[0])
        marks = first[2] + [2] * len(second[2]) + [0] * rest
        packed.append((first[0] + second[0] + [0] * rest, first[1] + second[1] + [-100] * rest, marks))
    write_instructions(folder / "loose", loose)
    write_instructions(folder / "packed", packed)


def write_instructions(prefix: Path, samples: list[tuple[list[int], list[int], list[int]]]) -> None:
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    for field, rows in zip(("input_ids", "labels", "attention_mask"), zip(*samples, strict=True), strict=True):
        builder = IndexedDatasetBuilder(f"{prefix}_packed_{field}_document.bin")
        for row in rows:
            builder.add_item(torch.tensor(row))
            builder.end_document()
        builder.finalize(f"{prefix}_packed_{field}_document.idx")


def shrunk(script: Path, folder: Path, steps: int) -> Flags:
    flags = flags_in([word for word in map(assumed, read_launch([f"@{script}"], {}).words) if word])
    for flag, most in flags_in(SIZES.split()).items():
        if flag in flags:
            flags[flag] = [min(*flags[flag], *most, key=int)]
    data = "text.jsonl"
    if "--is-instruction-dataset" in flags:
        data = "packed" if "--reset-attention-mask" in flags else "loose"
    changes = {
        "--data-path": folder / data,
        "--tokenizer-name-or-path": folder / "tokenizer",
        "--train-iters": steps,
        "--save-interval": steps // 2,
        "--lr": 3e-3,
    }
    layers = {flag: values for flag, values in LAYERS.items() if flag in flags}
    return flags | layers | {flag: [str(value)] for flag, value in changes.items()}


def train(script: Path, folder: Path, steps: int) -> str:
    flags, place = shrunk(script, folder, steps), folder / script.stem
    shutil.rmtree(place, ignore_errors=True)
    place.mkdir()
    tp, pp, ep, cp = (
        int(flags.get(f"--{kind}-parallel-size", ["1"])[0])
        for kind in ("tensor-model", "pipeline-model", "expert-model", "context")
    )
    ranks = pp * max(tp * cp, ep * int(flags.get("--expert-tensor-parallel-size", [tp])[0]))
    launcher = LAUNCHER.format("launch" if "torch.distributed.launch" in script.read_text() else "run")
    start = [sys.executable, "-c", launcher, "--nproc-per-node", str(ranks), str(folder / "entry.py")]
    began = time.monotonic()

    # A HuggingFace folder that has been converted, with the weights of one step in place of a converter's.
    converted, saved = place / f"start/megatron_cache_tp{tp}pp{pp}ep{ep}", place / "saved"
    fresh = without(flags, "--enable-hf2mg-convert", "--load", "--exit-on-missing-checkpoint")
    run(start, fresh | {"--save": [str(converted)], "--exit-interval": ["1"]}, place / "start.log")
    (converted.parent / "model.safetensors").touch()

    flags |= {"--load": [str(converted.parent)], "--save": [str(saved)]}
    losses = run(start, flags, place / "train.log")
    (saved / "latest_checkpointed_iteration.txt").write_text(str(steps // 2))
    resumed = run(start, without(flags, "--finetune", "--save") | {"--load": [str(saved)]}, place / "resume.log")

    first, last = mean(list(losses.values())[:3]), mean(list(losses.values())[-3:])
    if not last < 0.95 * first:
        raise RuntimeError(f"the loss went from {first:.3f} to {last:.3f}; see {place}")
    # Only that step: these scripts drop the optimizer's state.
    if next(iter(resumed.items())) != (step := steps // 2 + 1, losses[step]):
        raise RuntimeError(f"the resumed run does not start with the loss of step {step}; see {place}")
    return (
        f"TP {tp}, PP {pp}, EP {ep}, CP {cp} on {ranks} ranks: loss {first:.3f} -> {last:.3f} in {steps} steps, "
        f"{losses[step]:.6f} at step {step} in both runs, {time.monotonic() - began:.0f} s"
    )


def without(flags: Flags, *names: str) -> Flags:
    return {flag: values for flag, values in flags.items() if flag not in names}


def run(start: list[str], flags: Flags, log: Path) -> dict[int, float]:
    """The loss of each step."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback}
    command = [*start, *(word for flag, values in flags.items() for word in (flag, *values))]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=environment) as process:
        try:
            process.wait(SECONDS)
        except subprocess.TimeoutExpired:
            # The launcher then ends its ranks.
            process.terminate()
    steps = re.findall(r"iteration +(\d+)/.*?lm loss: (\S+)", log.read_text())
    if process.returncode or not steps:
        raise RuntimeError(f"exit status {process.returncode} after {len(steps)} steps; see {log}")
    return {int(step): float(loss) for step, loss in steps}


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
