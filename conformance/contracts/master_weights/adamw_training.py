"""What a training script does to its optimizer between checkpoints, done to `MasterAdamW` and to AdamW."""

import copy
import warnings
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass

import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from torch.optim import lr_scheduler

from conformance.compare import Mismatch, assert_identical, assert_within
from conformance.contracts.master_weights.adamw_shadow import Shadow, flat
from conformance.strategies import Fill

# Two are alike, for whatever is kept by shape. The first four are there from the start, in two groups.
SHAPES = ((5, 3), (33,), (33,), (), (17,), (0,))
MIXED = (torch.bfloat16, torch.float32, torch.bfloat16, torch.float16, torch.float16, torch.float32)
ALL = tuple(range(len(SHAPES)))
SETTINGS = {
    "lr": (0.03, 0.25, 0.0, 1e-4, -1e-3),
    "betas": ((0.9, 0.95), (0.5, 0.75), (0.0, 0.6), (0.8, 0.999), (0.3, 0.0)),
    "eps": (1e-8, 0.125, 1e-3, 1.0, 1e-5),
    "weight_decay": (0.1, 0.5, 0.0, 1.0, 0.01),
}
SCHEDULERS = {
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
}


@dataclass(frozen=True)
class Setup:
    compress_state: bool = False
    mixed: bool = False
    # Given to the constructor, and turned off in the second group.
    options: tuple[str, ...] = ()
    named: bool = False
    tensor_lr: bool = False


def one_of(*values):
    return st.sampled_from(values)


setups = st.builds(
    Setup, st.booleans(), st.booleans(), one_of((), ("amsgrad",), ("maximize",)), st.booleans(), st.booleans()
)
indices, variants = st.sampled_from(ALL), st.integers(0, 4)
GRADIENTS = ("new", "refilled", "main_grad", "refilled main_grad", "zero", "left")
CALLS = ("plain", "closure", "under no_grad", "with hooks")


def _gradient_of(param):
    return param.grad if getattr(param, "main_grad", None) is None else param.main_grad


def _settings(variant):
    return {name: values[variant] for name, values in SETTINGS.items()}


class Training(RuleBasedStateMachine):
    """`masters` are what the masters must be. Each step is judged from them, and nothing else may move them."""

    def __init__(self, subject, package):
        super().__init__()
        self.subject, self.package, self.salt = subject, package, 0

    def values(self, shape, dtype, scale=1.0, layout="contiguous"):
        self.salt += 1
        return Fill(self.subject.seed, scale, layout).make(shape, dtype, salt=self.salt)

    def new_param(self, index):
        dtype = MIXED[index] if self.setup.mixed else torch.bfloat16
        layout = "transposed" if self.setup.named else "contiguous"
        return torch.nn.Parameter(self.subject.place(self.values(SHAPES[index], dtype, layout=layout)))

    def group(self, params, span, **settings):
        listed = [(f"p{index}", params[index]) if self.setup.named else params[index] for index in span]
        return {"params": listed, **copy.deepcopy(settings)}

    def build(self, make, params, variant, **options):
        first = {"lr": torch.tensor(0.125, dtype=torch.float64)} if self.setup.tensor_lr else {}
        second = {**_settings(1 - variant), **dict.fromkeys(self.setup.options, False), "tag": variant}
        groups = [self.group(params, (0, 1), **first), self.group(params, (2, 3), **second)]
        options |= dict.fromkeys(self.setup.options, True)
        groups += [self.group(params, (4, 5))] if len(params) > 4 else []
        return make(groups, **_settings(variant), **options)

    def both(self):
        return (self.params, self.optimizer), (self.shadow.params, self.shadow.optimizer)

    def weights(self):
        return [param.detach().cpu().float().clone() for param in self.params]

    def start(self, setup):
        self.setup, self.compress_state = setup, setup.compress_state
        self.params = [self.new_param(index) for index in range(4)]
        self.params[1].requires_grad_(False)
        self.optimizer = self.build(self.package.MasterAdamW, self.params, 0, compress_state=setup.compress_state)
        self.masters = self.weights()
        doubles = [master.double().requires_grad_() for master in self.masters]
        self.shadow = Shadow(doubles, self.build(torch.optim.AdamW, doubles, 0))

    @invariant()
    def agree(self):
        for index, (param, master) in enumerate(zip(self.params, self.masters, strict=True)):
            assert_identical(f"weight {index}", param, master.to(param.dtype))
            assert_identical(f"master {index}", copied := self.optimizer.master(param), master)
            copied.detach().zero_()
        self.shadow.judge_groups(self.optimizer.param_groups)

    # Steps

    def give_gradient(self, param, kind, scale):
        name, dtype = ("main_grad", torch.float32) if "main_grad" in kind else ("grad", param.dtype)
        if name == "grad":
            vars(param).pop("main_grad", None)
        if kind != "left":
            grad = self.subject.place(self.values(param.shape, dtype, 0.0 if kind == "zero" else scale))
            if "refilled" in kind and getattr(param, name, None) is not None:
                # Behind the version counter's back, as a collective writes.
                getattr(param, name).data.copy_(grad)
            else:
                setattr(param, name, grad)

    @rule(
        which=st.just(ALL) | st.lists(indices, unique=True).map(tuple),
        gradient=one_of(*GRADIENTS),
        scale=one_of(1.0, 8.0, 2**-10),
        call=one_of(*CALLS),
    )
    def step(self, which=ALL, gradient="new", scale=1.0, call="plain"):
        given, calls, loss = {}, [], object()

        def backward():
            calls.append("closure" if torch.is_grad_enabled() else "closure without gradients")
            for index, param in enumerate(self.params):
                # A frozen parameter gets no new gradient, but torch steps it on one that is left.
                if index in which and (param.requires_grad or gradient == "left"):
                    self.give_gradient(param, gradient, scale)
                else:
                    param.grad = param.main_grad = None
                if (grad := _gradient_of(param)) is not None:
                    given[index] = grad.to("cpu", copy=True)
            return loss

        def late_backward(*_):
            # torch runs a hook once for each class whose `step` a subclass passes through.
            if not calls:
                backward()

        with ExitStack() as stack:
            if call == "with hooks":
                stack.enter_context(self.optimizer.register_step_pre_hook(late_backward))
                stack.enter_context(self.optimizer.register_step_post_hook(lambda *_: calls.append("hook")))
            elif call != "closure":
                backward()
            with torch.no_grad() if call in ("closure", "under no_grad") else nullcontext():
                returned = self.optimizer.step(backward) if call == "closure" else self.optimizer.step()
        if returned is not (loss if call == "closure" else None):
            raise Mismatch(f"a step ({call}) returned {returned!r}")
        if [name for name in calls if name != "hook"] != ["closure"] or (call == "with hooks") != ("hook" in calls):
            raise Mismatch(f"a step ({call}) must run its closure and its hooks, but ran {calls}")
        for index, before in given.items():
            assert_identical(f"gradient {index} after the step", _gradient_of(self.params[index]), before)
        if given:
            oracle, bound = self.shadow.step(self.masters, given)
            for index in given:
                self.masters[index] = self.optimizer.master(self.params[index]).detach().to("cpu", copy=True)
            masters = flat(self.masters[index] for index in given)
            assert_within(f"masters {list(given)}, end to end", masters, oracle, bound, torch.float32)

    @rule()
    def fail_in_closure(self):
        try:
            self.optimizer.step({}.popitem)
        except KeyError:
            return
        raise Mismatch("a step hid the error of its closure")

    @rule(set_to_none=st.booleans())
    def zero_grad(self, set_to_none):
        had = [param.grad is not None for param in self.params]
        self.optimizer.zero_grad(set_to_none=set_to_none)
        for index, param in enumerate(self.params):
            if had[index] and not set_to_none:
                assert_identical(f"zeroed gradient {index}", param.grad, torch.zeros(param.shape, dtype=param.dtype))
            elif param.grad is not None:
                raise Mismatch(f"parameter {index} has a gradient after zero_grad")

    # Settings

    @rule(number=st.integers(0, 2), name=one_of(*SETTINGS), variant=variants, new_dict=st.booleans())
    def set(self, number, name, variant, new_dict=False):
        for _, optimizer in self.both():
            groups, value = optimizer.param_groups, SETTINGS[name][variant]
            at = number % len(groups)
            groups[at] = dict(groups[at]) if new_dict else groups[at]
            if torch.is_tensor(groups[at][name]):
                groups[at][name].fill_(value)
            else:
                groups[at][name] = value

    @rule(name=one_of(*SCHEDULERS))
    def schedule(self, name):
        for _, optimizer in self.both():
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*lr_scheduler.step")
                SCHEDULERS[name](optimizer).step()

    @rule(own_settings=st.booleans())
    def add_group(self, own_settings):
        if len(self.params) < len(SHAPES):
            self.params += [self.new_param(index) for index in (4, 5)]
            self.masters += self.weights()[4:]
            self.shadow.params += [master.double().requires_grad_() for master in self.masters[4:]]
            # A zero or a False is a setting, and lr is left to the default.
            own = {name: name not in self.setup.options for name in ("amsgrad", "maximize")}
            own |= {"betas": (0.0, 0.6), "eps": 1e-3, "weight_decay": 0.0}
            for params, optimizer in self.both():
                optimizer.add_param_group(self.group(params, (4, 5), **(own if own_settings else {})))

    # Parameters and live state

    @rule(index=indices)
    def freeze_or_thaw(self, index):
        param = self.params[index % len(self.params)]
        param.requires_grad_(not param.requires_grad)

    @rule()
    def move_weights(self):
        """As flattening or offloading does. What they leave behind is no longer theirs."""
        for param in self.params:
            old, param.data = param.data, param.data.clone()
            old.fill_(torch.nan)

    @rule()
    def move_state(self):
        for entry in self.optimizer.state.values():
            for name, old in entry.items():
                if torch.is_tensor(old):
                    entry[name] = old.to("cpu", copy=True).to(old.device)
                    old.zero_()

    @rule(index=indices)
    def reload_weights(self, index):
        param = self.params[index % len(self.params)]
        param.data.copy_(self.values(param.shape, param.dtype))
        self.masters = self.weights()
        self.optimizer.reload_weights()

    @rule(index=indices)
    def write(self, index):
        """As clipping or swapping in an average does. The new master is anything that rounds to the new weight."""
        param = self.params[index := index % len(self.params)]
        param.detach().copy_(written := self.values(param.shape, param.dtype))
        self.masters[index] = self.optimizer.master(param).detach().to("cpu", copy=True)
        assert_identical(f"master {index} after a write, rounded", self.masters[index].to(param.dtype), written)

    @rule(index=indices)
    def forget(self, index):
        index %= len(self.params)
        for params, optimizer in self.both():
            optimizer.state.pop(params[index], None)
        self.allow_rounded([index])

    def allow_rounded(self, which):
        """Where the state is gone, the weight stays. Its master may stay too, or start again from the weight."""
        for index in which:
            if not torch.equal(self.optimizer.master(self.params[index]).cpu(), self.masters[index]):
                self.masters[index] = self.masters[index].to(self.params[index].dtype).float()

    @rule()
    def copy_whole(self):
        old_params, old = self.params, self.optimizer
        self.params, self.optimizer = copy.deepcopy((old_params, old))
        self.disturb(old_params, old)

    @rule()
    def train_another(self):
        params = [self.new_param(index) for index in range(4)]
        self.disturb(params, self.build(self.package.MasterAdamW, params, 1, compress_state=self.compress_state))

    def disturb(self, params, optimizer):
        for param in params:
            self.give_gradient(param, "new", 1.0)
        optimizer.step()
