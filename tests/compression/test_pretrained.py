"""Activation compression on a real model and real text."""

from contextlib import nullcontext
from pydoc_data.topics import topics

import pytest
import torch

from conformance import tolerances
from conformance.compare import assert_identical
from conformance.contracts.compression.memory import device_growth
from mindspeed_npu import compress_activations

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.depth("default")
def test_smollm2_keeps_under_two_thirds_of_its_activations(subject):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).train().to(subject.device)
    # A chapter of Python's own reference manual.
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(topics["execmodel"], return_tensors="pt").input_ids[
        :, :512
    ]
    assert tokens.shape == (1, 512)
    tokens = tokens.to(subject.device)

    def step(context):
        with device_growth(subject.device) as growth, context() as stats:
            loss = model.model(tokens, use_cache=False).last_hidden_state[..., 0].sum()
        live = growth()
        # This gradient passes through every layer, and so depends on almost all that was saved.
        return live, stats, torch.autograd.grad(loss, model.model.layers[0].input_layernorm.weight)[0]

    stock, _, expected = step(nullcontext)
    ours, stats, actual = step(compress_activations)
    print(f"{ours} of {stock} live bytes: {ours / stock:.3f}; {stats}")
    assert_identical("the gradient", actual, expected)
    assert ours <= tolerances.PRETRAINED_ACTIVATION_SHARE * stock
    assert stats.stored_bytes <= tolerances.PRETRAINED_ACTIVATION_SHARE * stats.raw_bytes
    assert abs(stats.raw_bytes - stock) <= tolerances.ACTIVATION_ACCOUNTING_SLACK * stock
