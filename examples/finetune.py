"""Fine-tunes a pretrained language model in plain PyTorch, once as stock and once with `mindspeed_npu`.

    pip install transformers
    python examples/finetune.py [--model NAME_OR_FOLDER] [--data FILE] [--save FOLDER]

Both runs see the same batches, and keep bf16 weights and gradients with fp32 masters and moments. Each has a process
of its own, so that its peak memory is its own: resident memory on the CPU, and allocated memory on a card.
"""

import argparse
import math
import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch

from conformance.emulator import active_chip
from mindspeed_npu import MasterAdamW, compress_activations

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class InputError(Exception):
    """The model or the text cannot be used."""


class Result(NamedTuple):
    losses: list[float]
    held_out_before: float
    held_out_after: float
    peak_bytes: int
    seconds_a_step: float


class StockAdamW:
    """torch's fused AdamW on fp32 copies. It widens one gradient at a time, so that stock's peak is no straw man."""

    def __init__(self, params, lr):
        self.masters = {param: param.detach().float() for param in params}
        self.optimizers = [torch.optim.AdamW([master], lr, fused=True) for master in self.masters.values()]

    @torch.no_grad()
    def step(self):
        for (param, master), optimizer in zip(self.masters.items(), self.optimizers, strict=True):
            if param.grad is not None:
                master.grad = param.grad.float()
                optimizer.step()
                optimizer.zero_grad()
                param.copy_(master)


def train(arguments, text, ours):
    model, tokenizer = load(arguments.model, arguments.device)
    held_out, *batches = cut_into_batches(tokenizer(text, verbose=False).input_ids, model.config, arguments)
    torch.manual_seed(0)

    # These are the two differences.
    if ours:
        optimizer, saving = MasterAdamW(model.parameters(), arguments.lr, compress_state=True), compress_activations
    else:
        optimizer, saving = StockAdamW(model.parameters(), arguments.lr), nullcontext

    before, losses, seconds = evaluate(model, held_out), [], []
    model.train()
    for step in range(arguments.steps):
        started, batch = time.perf_counter(), batches[step % len(batches)]
        with saving():
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        model.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - started)
        print(f"{'mindspeed_npu' if ours else 'stock'}: step {step + 1} of {arguments.steps}", file=sys.stderr)
    # The first step also compiles kernels.
    result = Result(losses, before, evaluate(model, held_out), peak_bytes(arguments.device), min(seconds))
    if ours and arguments.save:
        model.save_pretrained(arguments.save)
        tokenizer.save_pretrained(arguments.save)
    return result


def load(name, device):
    try:
        import transformers
    except ImportError:
        raise InputError("this example needs transformers: pip install transformers") from None
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"--model {name} cannot be loaded: {error}") from None
    return model.to(device, torch.bfloat16), tokenizer


def cut_into_batches(tokens, config, arguments):
    """Passages that do not overlap, shuffled."""
    size, length = arguments.batch_size, arguments.sequence_length
    if length > (longest := getattr(config, "max_position_embeddings", length)):
        raise InputError(f"--sequence-length is {length}, and the model takes at most {longest}")
    if (count := len(tokens) // (size * length)) < 2:
        raise InputError(
            f"--data has {len(tokens)} tokens; a batch to train on and one to hold out take {2 * size * length}"
        )
    passages = torch.tensor(tokens[: count * size * length]).view(-1, length)
    order = torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))
    return passages[order].view(count, size, length)[: arguments.steps + 1].to(arguments.device)


@torch.no_grad()
def evaluate(model, batch):
    return model.eval()(batch, labels=batch, use_cache=False).loss.item()


def peak_bytes(device):
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return torch.get_device_module(device).max_memory_allocated()


def in_a_fresh_process(*arguments):
    # glibc would keep freed tensors resident, by an amount that changes from run to run.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**17))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(train, *arguments).result()


def show(stock, ours, device):
    def row(label, values, form=".4f"):
        print(f"{label:24}" + "".join(f"{value:>15{form}}" for value in values))

    row(f"on {device}{' (emulated)' if device == 'npu' and active_chip() else ''}", ("stock", "mindspeed_npu"), "")
    for step, losses in enumerate(zip(stock.losses, ours.losses, strict=True), 1):
        row(f"loss at step {step}", losses)
    row("held-out loss, before", (stock.held_out_before, ours.held_out_before))
    row("held-out loss, after", (stock.held_out_after, ours.held_out_after))
    row("fastest step, s", (stock.seconds_a_step, ours.seconds_a_step), ".2f")
    row("peak memory, MiB", (stock.peak_bytes / 2**20, ours.peak_bytes / 2**20), ",.0f")
    print(f"Peak memory is {ours.peak_bytes / stock.peak_bytes:.2f} of stock's.")


def main():
    card = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", default=MODEL, metavar="NAME_OR_FOLDER", help="a causal language model (default: %(default)s)")
    add("--data", type=Path, metavar="FILE", help="UTF-8 text (default: Python's language reference)")
    add("--save", type=Path, metavar="FOLDER", help="a new folder for the model that mindspeed_npu trained")
    add("--device", choices=sorted({"cpu", card}), default=card)
    add("--steps", type=int, default=8)
    add("--batch-size", type=int, default=2)
    add("--sequence-length", type=int, default=512)
    add("--lr", type=float, default=1e-4)
    arguments = parser.parse_args()
    for name, least in (("steps", 1), ("batch_size", 1), ("sequence_length", 2), ("lr", 0)):
        if not least <= getattr(arguments, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    try:
        text = arguments.data.read_text("utf-8-sig") if arguments.data else "\n".join(dict.fromkeys(topics.values()))
    except (OSError, UnicodeError) as error:
        parser.error(f"--data {arguments.data}: {error}")
    try:
        if arguments.save:
            arguments.save.mkdir(parents=True, exist_ok=True)
            if any(arguments.save.iterdir()):
                parser.error(f"--save {arguments.save} is not empty")
    except OSError as error:
        parser.error(f"--save: {error}")
    try:
        show(*(in_a_fresh_process(arguments, text, ours) for ours in (False, True)), arguments.device)
    except InputError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
