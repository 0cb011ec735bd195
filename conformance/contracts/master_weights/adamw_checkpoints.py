"""Adds saving and loading to what is done to both optimizers."""

import copy
import io
from contextlib import ExitStack

import torch
from hypothesis import strategies as st
from hypothesis.stateful import initialize, invariant, rule
from torch.utils._pytree import tree_leaves, tree_map_only

from conformance.compare import Mismatch, assert_identical
from conformance.contracts.master_weights.adamw_shadow import MOMENTS, flat
from conformance.contracts.master_weights.adamw_training import Training, one_of, setups

DAMAGES = {
    "a group short of a parameter": lambda saved: saved["param_groups"][-1]["params"].pop(),
    "a longer moment": lambda saved: saved["state"][max(saved["state"])].update(exp_avg_sq=torch.ones(34)),
    "a longer master": lambda saved: saved["state"][max(saved["state"])].update(master=torch.ones(34)),
}


def through_a_file(state_dict):
    torch.save(tree_map_only(torch.Tensor, torch.Tensor.cpu, state_dict), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def _renaming(old, new):
    def hook(_, saved):
        state = {key: {new if k == old else k: v for k, v in entry.items()} for key, entry in saved["state"].items()}
        return {**saved, "state": state}

    return hook


class BesideAdamW(Training):
    def __init__(self, subject, package):
        super().__init__(subject, package)
        # `handled` has the last state dict that the optimizer gave and the last that it took, each with a copy.
        self.handled, self.saves = [], []

    @initialize(setup=setups)
    def start(self, setup):
        super().start(setup)
        self.save()

    @invariant()
    def state_dicts_stay_as_they_were(self):
        for what, held, before in self.handled:
            now = tree_leaves(held)
            if len(now) != len(before) or not all(
                torch.equal(a.cpu(), b) if torch.is_tensor(b) else a == b for a, b in zip(now, before, strict=True)
            ):
                raise Mismatch(f"a state dict that was {what} has changed since")

    def watch(self, what, state_dict):
        before = [leaf.to("cpu", copy=True) if torch.is_tensor(leaf) else leaf for leaf in tree_leaves(state_dict)]
        self.handled = [*(item for item in self.handled if item[0] != what), (what, state_dict, before)]
        return state_dict

    @rule(hooked=st.booleans())
    def save(self, hooked=False):
        with ExitStack() as stack:
            if hooked:
                stack.enter_context(self.optimizer.register_state_dict_pre_hook(lambda _: self.set(0, "eps", 2)))
                stack.enter_context(self.optimizer.register_state_dict_post_hook(_renaming("exp_avg", "m")))
            saved = through_a_file(self.watch("saved", self.optimizer.state_dict()))
        if hooked and (saved["param_groups"][0]["eps"] != 1e-3 or any("exp_avg" in e for e in saved["state"].values())):
            raise Mismatch("state_dict passed over a hook, or what it returned")
        saved = _renaming("m", "exp_avg")(None, saved)
        stepped = self.shadow.judge_saved(saved)
        for index, entry in stepped.items():
            assert_identical(f"the saved master {index}", entry.get("master"), self.masters[index])
        self.saves.append((saved, stepped, self.weights()))

    @rule(back=st.integers(0, 3), into=one_of("itself", "a new optimizer", "a new model"), hooked=st.booleans())
    def load(self, back, into="itself", hooked=False):
        saved, stepped, weights = self.saves[max(len(self.saves) - 1 - back, 0)]
        given = copy.deepcopy(saved)
        if len(weights) != len(self.params):
            self.refuse("one with fewer groups", given)
            return
        if into == "a new model":
            self.params = [self.new_param(index) for index in range(len(self.params))]
        if into != "itself":
            self.compress_state = not self.compress_state
            self.optimizer = self.build(self.package.MasterAdamW, self.params, 1, compress_state=self.compress_state)
            self.masters, self.shadow.optimizer = self.weights(), self.build(torch.optim.AdamW, self.shadow.params, 1)
        given["state"] = tree_map_only(
            torch.Tensor, lambda t: t.to(self.subject.device) if t.dim() else t, given["state"]
        )
        seen = []
        with ExitStack() as stack:
            if hooked:
                given = _renaming("exp_avg", "m")(None, given)
                stack.enter_context(self.optimizer.register_load_state_dict_pre_hook(_renaming("m", "exp_avg")))
                stack.enter_context(
                    self.optimizer.register_load_state_dict_post_hook(lambda _: seen.append(self.weights()))
                )
            self.optimizer.load_state_dict(self.watch("loaded", given))
        if hooked and not (seen and torch.equal(flat(seen[-1]), flat(self.weights()))):
            raise Mismatch("load_state_dict must run its post hook, once the state is loaded")
        self.shadow.load(saved)
        # One step on zero gradients is how torch allocates state, so such a state need not count as stepped.
        is_blank = all(entry["step"] == 1 and not entry["exp_avg_sq"].any() for entry in stepped.values())
        for index, entry in stepped.items():
            if not is_blank or torch.equal(self.optimizer.master(self.params[index]).cpu(), entry["master"]):
                self.masters[index] = entry["master"].clone()
        self.allow_rounded(index for index in range(len(self.params)) if is_blank or index not in stepped)

    @rule(dtype=one_of(torch.float32, torch.bfloat16))
    def load_torchs(self, dtype):
        """AdamW still holds any masters that it was given, as they were then."""
        saved = self.shadow.optimizer.state_dict()
        kept = (*MOMENTS, "master") if self.subject.is_ours else MOMENTS
        saved["state"] = {
            key: {"step": entry["step"], **{name: entry[name].to(dtype) for name in kept if name in entry}}
            for key, entry in saved["state"].items()
        }
        self.optimizer.load_state_dict(self.watch("loaded", copy.deepcopy(saved)))
        self.shadow.load(saved)
        self.allow_rounded(range(len(self.params)))

    @rule(damage=one_of(*DAMAGES))
    def load_damaged(self, damage):
        params = [self.new_param(index) for index in range(len(self.params))]
        self.disturb(params, other := self.build(self.package.MasterAdamW, params, 1))
        DAMAGES[damage](saved := through_a_file(other.state_dict()))
        self.refuse(damage, saved)

    def refuse(self, what, state_dict):
        try:
            self.optimizer.load_state_dict(state_dict)
        except (ValueError, RuntimeError):
            self.shadow.judge_saved(through_a_file(self.optimizer.state_dict()))
        else:
            raise Mismatch(f"load_state_dict took a state dict that does not fit: {what}")
