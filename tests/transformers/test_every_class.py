"""Every class of transformers that uses its experts interface, against its own eager code."""

import inspect
import re
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from conformance.contracts.transformers.judging import PRECISIONS, judge, on_routed_tokens
from conformance.contracts.transformers.models import enabled, needing, randomize

EXPERTS, HIDDEN = 6, 16


def classes():
    spec = find_spec("transformers")
    for path in sorted(Path(spec.origin).parent.glob("models/*/modeling_*.py")) if spec else ():
        for name in re.findall(r"^@use_experts_implementation.*\nclass (\w+)", path.read_text("utf-8"), re.MULTILINE):
            yield f"transformers.models.{path.parent.name}.{path.stem}", name


def small(name, value):
    if re.search(r"^(num|n|moe_num)_(\w+_)?experts$", name) and "shared" not in name:
        return EXPERTS
    if re.search("intermediate|ffn_hidden|ffn_dim", name):
        return 24
    if name in ("hidden_size", "d_model") or (name.endswith(("latent_size", "hidden_size")) and value):
        return HIDDEN
    return 0.5 if name.endswith("_limit") else value


class Shrunken:
    """A config with tiny experts, whose limits are low enough to matter."""

    def __init__(self, config):
        self.config = config

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return small(name, getattr(self.config, name))


def build(module, kind):
    """From the first of the model's configs that has what the class reads."""
    more = list(inspect.signature(kind).parameters)[1:]
    configs = [
        c
        for c in vars(module).values()
        if inspect.isclass(c) and issubclass(c, needing("transformers").PreTrainedConfig)
    ]
    for config in configs:
        try:
            return kind(Shrunken(config()), **{name: small(name, 0.5 if "limit" in name else 0) for name in more})
        except AttributeError:
            continue
    pytest.fail(f"none of {configs} builds it")


@pytest.mark.depth("deep")
@pytest.mark.parametrize(("module", "name"), [pytest.param(*each, id=each[1]) for each in classes()])
def test_it_equals_eager(subject, module, name):
    module = import_module(module)
    experts = randomize(build(module, getattr(module, name)), 0)
    call = on_routed_tokens(0, EXPERTS, HIDDEN, sentinels=True)
    with enabled():
        # Ergo's own eager code raises under autocast.
        for precision in [each for each in PRECISIONS if (name, each) != ("ErgoExperts", "autocast")]:
            is_refused = (name, precision) == ("OpenAIPrivacyFilterExperts", "bf16")
            with pytest.raises(ValueError, match=name) if is_refused else nullcontext():
                assert "experts.matmul" in judge(subject, experts, call, precision)


@pytest.mark.depth("deep")
@pytest.mark.parametrize("family", ["qwen3_moe", "nemotron_h"])
def test_every_activation_equals_eager(subject, family):
    module = import_module(f"transformers.models.{family}.modeling_{family}")
    (name,) = (name for path, name in classes() if path == module.__name__)
    experts, activations = randomize(build(module, getattr(module, name)), 0), needing("transformers").activations
    with enabled():
        for activation in activations.ACT2CLS:
            experts.act_fn = activations.ACT2FN[activation]
            judge(subject, experts, on_routed_tokens(0, EXPERTS, HIDDEN), "fp32")
