"""The example, run as a user runs it: on a small Llama in a folder, and under --deep on the pretrained model."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/finetune.py"
SECONDS = 3600

pytestmark = pytest.mark.depth("default")


@pytest.fixture
def small_model(tmp_path):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel())
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.train([str(ROOT / "LICENSE")])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "small model")
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=words.get_vocab_size(), max_position_embeddings=64, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "small model")
    return tmp_path / "small model"


def run(folder, *arguments):
    """Each row of the table that it prints, as stock's figure and ours."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    command, environment = [sys.executable, EXAMPLE, *arguments], {**os.environ, "PYTHONPATH": path}
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=SECONDS)
    assert ended.returncode == 0, ended.stderr
    print(ended.stdout)
    rows = re.findall(r"^(.+?) {2,}([\d.,]+) +([\d.,]+)$", ended.stdout, re.MULTILINE)
    return {label: [float(figure.replace(",", "")) for figure in figures] for label, *figures in rows}


def check_losses(table):
    stock, ours = table["loss at step 1"]
    assert ours == stock
    (before, _), (stock, ours) = table["held-out loss, before"], table["held-out loss, after"]
    # The optimizers round differently, which must be small beside what was learned.
    assert abs(ours - stock) < (before - stock) / 20


def test_a_users_own_model_and_text_are_trained_and_saved(small_model, tmp_path):
    from safetensors.torch import load_file

    options = ["--sequence-length", "32", "--batch-size", "4", "--lr", "3e-3", "--save", "tuned"]
    table = run(tmp_path, "--model", small_model, "--data", ROOT / "LICENSE", *options)
    check_losses(table)
    assert min(table["peak memory, MiB"]) > 0
    before, after = (load_file(folder / "model.safetensors") for folder in (small_model, tmp_path / "tuned"))
    assert after.keys() == before.keys()
    assert not any(torch.equal(after[name], before[name].bfloat16()) for name in before if "proj" in name)


@pytest.mark.depth("deep")
def test_smollm2_learns_as_stock_does_in_less_memory(tmp_path):
    pytest.importorskip("transformers")
    table = run(tmp_path, "--steps", "4")
    check_losses(table)
    stock, ours = table["peak memory, MiB"]
    assert ours < stock


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps", "0"], "--steps must be at least 1"),
        (["--lr", "nan"], "--lr must be"),
        (["--data", "missing.txt"], "--data missing.txt"),
        (["--data", "small model/model.safetensors"], "can't decode"),
        (["--data", "empty.txt"], "--data has 0 tokens"),
        (["--sequence-length", "65"], "at most 64"),
        (["--save", "small model"], "is not empty"),
        (["--model", "."], "--model . cannot be loaded"),
    ],
)
def test_bad_input_is_named(small_model, tmp_path, monkeypatch, capsys, arguments, message):
    (tmp_path / "empty.txt").touch()
    main = runpy.run_path(str(EXAMPLE))["main"]
    main.__globals__["in_a_fresh_process"] = main.__globals__["train"]
    monkeypatch.chdir(tmp_path)
    defaults = ["--data", str(ROOT / "LICENSE"), "--sequence-length=8"]
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--model", str(small_model), *defaults, *arguments])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err
