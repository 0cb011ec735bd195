"""The first NaN or Inf on one rank."""

import copy
import gc
import math
import pickle
import subprocess
import sys
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from conformance.compare import assert_identical
from conformance.live.nonfinite import readings
from conformance.live.nonfinite.ledger import MOST_SKIPS
from tests.watch import plants
from tests.watch.plants import place


class Applying(nn.Module):
    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def causal(x):
    return torch.full((len(x), len(x)), -math.inf).triu(1)


class Block(nn.Module):
    between = staticmethod(lambda x: x)

    def __init__(self):
        super().__init__()
        self.norm, self.q, self.k, self.up = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.weigh, self.act, self.last = nn.Softmax(-1), nn.ReLU(inplace=True), Applying()

    def forward(self, x, bias):
        y = self.norm(x)
        x = x + self.weigh(self.q(y) @ self.k(y).T + bias) @ y
        return x + self.last(self.between(self.act(self.up(self.act(x.clone())))))


class Net(nn.Module):
    """With a mask that a module makes, masked scores, masked logits, in-place operators and a module called twice."""

    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.bias, self.reentrant = nn.Linear(8, 8), Applying(causal), reentrant
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = Applying(lambda x: x.index_fill(1, torch.tensor([7]), -math.inf))

    def forward(self, x):
        x, bias = self.first(x), self.bias(x)
        for block in self.blocks:
            x = block(x, bias) if self.reentrant is None else checkpoint(block, x, bias, use_reentrant=self.reentrant)
        return {"logits": self.head(x), "count": torch.tensor(len(x))}


def loss_of(model, x=None):
    x = torch.linspace(-1, 1, 32).view(4, 8) if x is None else x
    return nn.functional.cross_entropy(model(x)["logits"].float(), torch.arange(4))


def train(model, steps, before_step=lambda step: None, loss=loss_of, optimizer=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters())
    for step in range(1, steps + 1):
        before_step(step)
        for _ in range(2):
            loss(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def calling(name, function):
    return lambda module: setattr(module, name, function)


def writing_through_data(module):
    module.register_forward_hook(lambda _, args, output: output.data[0].fill_(math.nan) is None or None)


def spoiling(_, gradients):
    return (plants.spoiled(gradients[0]),)


FAULTS = {
    "a NaN output": ("blocks.1.k", plants.in_output, "forward"),
    "an Inf output": ("blocks.0.up", lambda module: plants.in_output(module, math.inf), "forward"),
    "a -Inf that ReLU hides": ("blocks.0.up", lambda module: plants.in_output(module, -math.inf), "forward"),
    "a -Inf in the residual": ("blocks.0.last", lambda module: plants.in_output(module, -math.inf), "forward"),
    "a NaN after masked scores": ("blocks.0.weigh", plants.in_output, "forward"),
    "a fully masked row": ("blocks.0.weigh", None, "forward"),
    "a parent's hook": ("blocks.0", plants.in_output, "forward"),
    "a write through .data": ("blocks.0.last", writing_through_data, "forward"),
    "code between children": ("blocks.1", calling("between", plants.spoiled), "forward"),
    "a weight": ("blocks.1.q", plants.in_weight, "forward"),
    "an activation's hook": ("blocks.1.k", plants.in_output_gradient, "backward"),
    "the first activation's hook": ("first", plants.in_output_gradient, "backward"),
    "a parameter's hook": ("blocks.0.norm", plants.in_weight_gradient, "backward"),
    "a module's backward hook": ("blocks.0.q", lambda m: m.register_full_backward_pre_hook(spoiling), "backward"),
    "a root of 0": ("blocks.1.last", calling("function", lambda x: (x - x).sqrt()), "backward"),
    "a root of 0 between children": ("blocks.0", calling("between", lambda x: (x - x).sqrt()), "backward"),
}


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_step_module_and_pass_are_named_once(watch, caplog, monkeypatch, fault, reentrant):
    monkeypatch.setattr(readings, "_FEWEST_REMEMBERED", 0)
    name, plant, phase = FAULTS[fault]
    # A hook's -Inf that does no harm, from the first step on, is a mask.
    for due in (1 + ("hides" in fault), 3):
        model = Net(reentrant)

        def before_step(step, model=model, due=due):
            assert (watching.first_nonfinite is None) == (step <= due)
            if step == due and plant is None:
                model.bias.function = lambda x: causal(x).index_fill(0, torch.tensor([1]), -math.inf)
            elif step == due:
                plant(model.get_submodule(name))

        with watch(every=100, model=model) as watching:
            train(model, due + 1, before_step)
        assert place(watching.first_nonfinite) == (due, 0, name, phase)
    assert len(caplog.messages) == 2
    assert f"step 3, rank 0, module {name}, {phase}" in caplog.messages[1]


@pytest.mark.parametrize(
    ("loss", "phase", "tensor"),
    [
        (lambda model: loss_of(model, plants.spoiled(torch.ones(4, 8))), "forward", "input"),
        (lambda model: loss_of(model) + math.nan, "forward", "the loss"),
        (lambda model: (loss_of(model) * 0).sqrt(), "backward", "gradient of the output.logits"),
    ],
)
def test_the_model_itself_answers_for_its_batch_and_its_loss(watch, loss, phase, tensor):
    model = Net()
    watching = watch(model=model)
    train(model, 1)
    loss(model).backward()
    assert (place(watching.first_nonfinite), watching.first_nonfinite.tensor) == ((2, 0, "", phase), tensor)


def test_what_happens_to_parameters_outside_the_passes_is_found(watch):
    model = Net()
    others = [param for param in model.parameters() if param is not model.blocks[1].q.bias]
    optimizer = torch.optim.SGD([{"params": others}, {"params": [model.blocks[1].q.bias], "lr": math.inf}])
    with watch(model=model) as watching:
        train(model, 1, optimizer=optimizer)
    assert place(watching.first_nonfinite) == (1, 0, "blocks.1.q", "optimizer")
    with watch(model=model) as watching:
        loss_of(model)
    assert watching.first_nonfinite.tensor == "bias, from the start"
    model = Net()
    with watch(model=model) as watching:
        loss_of(model).backward()
        model.first.weight.grad[0] = math.inf
        torch.optim.SGD(model.parameters()).step()
    assert place(watching.first_nonfinite) == (1, 0, "first", "backward")


@pytest.mark.parametrize("through", [lambda grad: grad, lambda grad: grad.data])
def test_a_gradient_is_named_before_clipping_spreads_its_nan(watch, through):
    model = Net()
    with watch(model=model) as watching:
        loss_of(model).backward()
        through(model.blocks[0].k.weight.grad)[0, 0] = math.nan
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        torch.optim.SGD(model.parameters()).step()
    assert place(watching.first_nonfinite) == (1, 0, "blocks.0.k", "backward")


@pytest.mark.parametrize("through", [lambda param: param, lambda param: param.data])
@pytest.mark.parametrize(("rate", "phase", "step"), [(0.1, "forward", 4), (math.inf, "optimizer", 3)])
def test_an_update_by_hand_ends_a_step(watch, through, rate, phase, step):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    with watch(model=model) as watching:
        for number in (1, 2, 3):
            for _ in range(2):
                model(torch.ones(2)).sum().backward()
            with torch.no_grad():
                through(model[0].bias).sub_(model[0].bias.grad * (rate if number == 3 else 0.1))
            assert watching.steps == number
        plants.in_output(model[0])
        model(torch.ones(2))
    assert place(watching.first_nonfinite) == (step, 0, "0", phase)


@pytest.mark.parametrize(
    ("name", "plant", "expected"),
    [
        ("encoder", lambda module: plants.in_output(module, -math.inf), "forward"),
        ("encoder.layers.0.self_attn", plants.in_output_gradient, "backward"),
        ("encoder.layers.0.self_attn.out_proj", plants.in_weight_gradient, "backward"),
    ],
)
@pytest.mark.parametrize("due", [1, 2])
def test_faults_in_torchs_transformer(watch, name, plant, expected, due):
    """The encoder's output is used only much later, and attention never calls `out_proj`."""
    model, x = nn.Transformer(4, 2, 1, 1, 4, batch_first=True), torch.arange(12.0).view(1, 3, 4)
    with watch(model=model) as watching:
        train(
            model,
            2,
            lambda step: step == due and plant(model.get_submodule(name)),
            lambda m: m(x, x, tgt_mask=causal(x[0])).square().sum(),
        )
    assert place(watching.first_nonfinite) == (due, 0, name, expected)


@pytest.mark.parametrize("how", ["hook", "forward"])
def test_logits_that_the_script_masks_are_no_alarm(watch, how):
    model, mask = nn.Sequential(nn.Linear(2, 3)), torch.tensor([0, 0, -math.inf])
    if how == "hook":
        model[0].register_forward_hook(lambda _, args, output: output + mask)
    else:
        model[0].forward = lambda x: nn.Linear.forward(model[0], x) + mask
    with watch(model=model) as watching:
        train(model, 2, loss=lambda m: m(torch.ones(2)).logsumexp(0))
    assert watching.first_nonfinite is None


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_what_a_linear_is_handed_is_blamed_on_its_caller(watch, phase):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    between = plants.spoiled if phase == "forward" else lambda x: (x - x).sqrt()
    inner = Applying(lambda x: second(between(first(x))))
    inner.first, inner.second = first, second
    model = nn.Sequential(inner)
    with watch(model=model) as watching:
        model(torch.ones(2)).sum().backward()
    assert place(watching.first_nonfinite) == (1, 0, "0", phase)


def test_a_wrapper_from_after_the_watch_outlasts_it(watch, monkeypatch):
    monkeypatch.setattr(torch.autograd, "backward", torch.autograd.backward)
    with watch(model=nn.Linear(2, 2)):
        theirs = torch.autograd.backward = partial(torch.autograd.backward)
    assert torch.autograd.backward is theirs


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_sound_run_keeps_its_bits_and_its_masks_are_no_alarm(watch, capsys, reentrant):
    model, twin, stock = Net(reentrant), Net(reentrant), torch.autograd.backward
    with watch(model=model) as watching:
        train(twin, 3)
        train(model, 3)
    for (name, actual), expected in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert_identical(name, actual, expected)
    assert (watching.first_nonfinite, watching.steps) == (None, 3)
    assert "steps 3, no NaN or Inf\n  -Inf taken for a mask" in capsys.readouterr().err
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert not any(param._post_accumulate_grad_hooks for param in model.parameters())
    assert torch.autograd.backward is stock


FORMS = {
    "fp8": lambda x: x.to(torch.float8_e4m3fn),
    "fp16 whose sum overflows": lambda x: (x * 6e4).half(),
    "fp32 whose sum overflows": lambda x: x * 3e38,
    "complex": lambda x: x.to(torch.complex64).conj(),
    "sparse": lambda x: x.to_sparse(),
    "compressed rows": lambda x: x.to_sparse_csr(),
    "jagged": lambda x: torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged),
    "expanded and transposed": lambda x: x.expand(3, 2, 2).mT,
    "nested in containers": lambda x: (None, x[:0], torch.ones(2).long(), x.to("meta"), {"a": [x]}),
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("form", FORMS)
def test_outputs_of_every_form_are_read_in_inference(watch, form):
    model = Applying(lambda value: FORMS[form](torch.tensor([[1.0, 1.0], [1.0, value]])))
    with watch(model=model) as watching, torch.inference_mode():
        for value in (1.0, 1.0, math.nan):
            model(value)
    assert place(watching.first_nonfinite) == (3, 0, "", "forward")
    assert "not looked at" not in str(watching)


@pytest.mark.parametrize("first", [slice(0, 2), slice(0, 4, 3)])
def test_a_finite_slice_does_not_vouch_for_the_rest_of_its_memory(watch, monkeypatch, first):
    monkeypatch.setattr(readings, "_FEWEST_REMEMBERED", 0)
    memory = torch.tensor([1.0, 1.0, math.nan, 1.0])
    model = nn.Sequential(Applying(lambda _: memory[first]), Applying(lambda _: memory[1:3]))
    with watch(model=model) as watching:
        model(None)
    assert place(watching.first_nonfinite) == (1, 0, "1", "forward")


def scaled_training(watch, steps, before_step=lambda model, step: None, scale=2.0**10, fused=False):
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=scale)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with watch(model=model) as watching:
        for step in range(1, steps + 1):
            planted = before_step(model, step)
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model)
            scaler.scale(loss).backward()
            assert planted or watching.first_nonfinite is None or step > 2
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if planted:
                planted.remove()
    return watching


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_that_the_scaler_skips_is_no_alarm(watch, caplog, fused):
    watching = scaled_training(watch, 12, scale=2.0**24, fused=fused)
    assert (watching.first_nonfinite, watching.steps, caplog.messages) == (None, 12, [])
    assert 0 < int(str(watching).partition("loss scaler skipped: ")[2].partition(";")[0]) < 12


@pytest.mark.parametrize(
    ("plant", "value", "steps", "expected"),
    [
        (plants.in_output, math.inf, [2], None),
        (plants.in_output, math.inf, [2, 3], (2, 0, "blocks.0.up", "forward")),
        (plants.in_output, math.nan, [2], (2, 0, "blocks.0.up", "forward")),
        (plants.in_output_gradient, math.nan, range(1, MOST_SKIPS + 1), (MOST_SKIPS, 0, "blocks.0.up", "backward")),
    ],
)
def test_what_no_loss_scale_cures_is_an_alarm(watch, plant, value, steps, expected):
    watching = scaled_training(
        watch, max(steps) + 1, lambda model, step: step in steps and plant(model.blocks[0].up, value)
    )
    assert place(watching.first_nonfinite) == expected


def test_copies_of_a_watched_model_run_unwatched_and_no_activation_is_kept(watch, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    model, kept = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)), []
    watching = watch(model=model)
    with model[1].register_forward_hook(lambda _, args, output: kept.append(weakref.ref(output.untyped_storage()))):
        model(torch.ones(2))
        model(torch.ones(2)).sum().backward()
    assert [storage() for storage in kept] == [None, None]
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other(torch.full((2,), math.nan)).sum().backward()
    model(torch.ones(2)).sum().backward()
    watching.stop()
    weight = weakref.ref(model[0].weight)
    del model
    assert (watching.first_nonfinite, weight()) == (None, None)


@pytest.mark.parametrize(
    ("watched", "expected", "told"),
    [
        ("compiled", (2, 0, "_orig_mod", "forward"), "seen from outside only"),
        ("inner", (2, 0, "2", "backward"), "only weights"),
    ],
)
def test_compiled_code_keeps_its_graph_whole_and_the_table_says_what_was_not_seen(watch, watched, expected, told):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.compiler.set_stance("default"), watch(model=compiled if watched == "compiled" else model) as watching:
        train(compiled, 2, lambda step: step == 2 and plants.in_weight(model[0]), lambda m: m(torch.ones(2)).sum())
    assert place(watching.first_nonfinite) == expected
    assert told in str(watching)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("compiled", [torch.jit.script, lambda block: block.compile(backend="eager") or block])
def test_a_block_that_is_scripted_or_compiled_in_place_is_named(watch, compiled):
    model = nn.Sequential(compiled(nn.Sequential(nn.Linear(2, 2), nn.Tanh())), nn.Linear(2, 2))
    with torch.compiler.set_stance("default"), watch(model=model) as watching:
        model(torch.ones(2))
        next(model.parameters()).data.fill_(math.nan)
        model(torch.ones(2))
    assert place(watching.first_nonfinite) == (1, 0, "0", "forward")


def test_a_reentrant_checkpoint_of_the_whole_model_is_training(watch):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.ones(2, requires_grad=True)
    with watch(model=model) as watching:
        checkpoint(model, x, use_reentrant=True).sum().backward()
        plants.in_output_gradient(model[1])
        checkpoint(model, x, use_reentrant=True).sum().backward()
    assert place(watching.first_nonfinite) == (1, 0, "1", "backward")


@pytest.mark.parametrize(
    ("name", "plant", "phase"),
    [
        ("model.layers.1.self_attn", plants.in_output, "forward"),
        ("model.layers.0.self_attn.v_proj", plants.in_output_gradient, "backward"),
        ("model.layers.1.mlp.gate", plants.in_weight_gradient, "backward"),
        ("model.layers.0.mlp.experts", lambda experts: experts.gate_up_proj.data.mul_(1e30), "forward"),
    ],
)
def test_faults_in_transformers_qwen3_moe(watch, capsys, name, plant, phase):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3MoeConfig(
        vocab_size=32, num_hidden_layers=2, num_experts=4, num_experts_per_tok=2, **sizes
    )
    model, tokens = transformers.Qwen3MoeForCausalLM(config), torch.arange(16).view(2, 8)
    with watch(model=model) as watching:
        model.generate(tokens, attention_mask=(tokens > 1).long(), max_new_tokens=3)
        train(
            model,
            3,
            lambda step: step == 2 and plant(model.get_submodule(name)),
            lambda m: m(tokens, labels=tokens).loss,
        )
    assert place(watching.first_nonfinite) == (2, 0, name, phase)
    assert "mismatches 0" not in capsys.readouterr().err


def test_a_run_that_dies_in_mid_forward_still_tells(request, tmp_path):
    script = f"""
import sys
sys.path.insert(0, {str(request.config.rootpath)!r})
import conformance, torch
model = torch.nn.Sequential(torch.nn.Threshold(2, float("nan")), torch.nn.Linear(3, 3))
conformance.watch(model=model)
model(torch.ones(2))
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "shapes cannot be multiplied" in run.stderr
    assert "steps 0, FIRST NaN at step 1, rank 0, module 0, forward: output" in run.stderr
