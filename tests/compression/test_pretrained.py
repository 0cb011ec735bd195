"""Activation compression on a real model and real text."""

from contextlib import ExitStack, nullcontext
from pydoc_data.topics import topics

import pytest
import torch

from conformance import tolerances
from conformance.compare import assert_identical
from conformance.contracts.compression.memory import device_growth
from mindspeed_npu import compress, compress_activations
from mindspeed_npu.backends import portable_only

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def tiles_share(model, tokens):
    """What an accelerator's codec keeps of the bf16 activations alone, in every fifth layer."""
    sizes = []

    def note(module, _, output):
        with portable_only():
            sizes.append((compress(output).device_nbytes, output.nbytes))

    modules = [each for layer in model.model.layers[::5] for each in layer.modules() if not list(each.children())]
    with ExitStack() as hooks, torch.no_grad():
        for module in modules:
            hooks.enter_context(module.register_forward_hook(note))
            if module.__class__ is torch.nn.Linear:
                hooks.enter_context(module.register_forward_pre_hook(lambda linear, args: note(linear, None, args[0])))
        model.model(tokens, use_cache=False)
    return sum(kept for kept, _ in sizes) / sum(raw for _, raw in sizes)


@pytest.mark.depth("default")
@pytest.mark.parametrize("length", [128, pytest.param(512, marks=pytest.mark.depth("deep"))])
def test_smollm2_keeps_under_two_thirds_of_its_activations(subject, length):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).train().to(subject.device)
    # A chapter of Python's own reference manual.
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(topics["execmodel"], return_tensors="pt").input_ids[
        :, :length
    ]
    assert tokens.shape == (1, length)
    tokens = tokens.to(subject.device)

    def step(context):
        with device_growth(subject.device) as growth, context() as stats:
            loss = model.model(tokens, use_cache=False).last_hidden_state[..., 0].sum()
        live = growth()
        # This gradient passes through every layer, and so depends on almost all that was saved.
        return live, stats, torch.autograd.grad(loss, model.model.layers[0].input_layernorm.weight)[0]

    assert tiles_share(model, tokens[:, :128]) <= tolerances.CODEC_ACTIVATION_SHARE
    stock, _, expected = step(nullcontext)
    ours, stats, actual = step(compress_activations)
    print(f"{ours} of {stock} live bytes: {ours / stock:.3f}; {stats}")
    assert_identical("the gradient", actual, expected)
    assert ours <= tolerances.PRETRAINED_ACTIVATION_SHARE * stock
    assert stats.stored_bytes <= tolerances.PRETRAINED_ACTIVATION_SHARE * stats.raw_bytes
    assert abs(stats.raw_bytes - stock) <= tolerances.ACTIVATION_ACCOUNTING_SLACK * stock
