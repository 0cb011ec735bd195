"""torch's own AdamW in fp64, kept beside an optimizer under test, with a bound on each of its moments."""

import copy

import torch

from conformance.bounds import Bounded
from conformance.bounds.adamw import adamw
from conformance.compare import Mismatch, assert_within

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
# They choose among torch's kernels, or are off unless given.
_OPTIONAL = {"amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay"}


def flat(tensors):
    return torch.cat([tensor.detach().cpu().flatten() for tensor in tensors])


def _plain(setting):
    if isinstance(setting, tuple | list):
        return [*map(_plain, setting)]
    return setting.item() if torch.is_tensor(setting) else setting


class Shadow:
    def __init__(self, params, optimizer):
        self.params, self.optimizer, self._errors = params, optimizer, {}

    def step(self, masters, grads):
        """Steps the parameters whose indices `grads` has, from `masters`. Returns them end to end, and their bound."""
        for index, param in enumerate(self.params):
            param.data = masters[index].double()
            param.grad = grads[index].double() if index in grads else None
        groups = {param: group for group in self.optimizer.param_groups for param in group["params"]}
        params = [self.params[index] for index in grads]

        def each(read):
            return [value for param in params for value in [read(groups[param])] * param.numel()]

        settings = {name: each(lambda group, name=name: float(group[name])) for name in ("lr", "eps", "weight_decay")}
        settings["betas"] = [each(lambda group, at=at: float(group["betas"][at])) for at in (0, 1)]
        start = Bounded.exact(flat(params))
        grad = Bounded.exact(flat(-p.grad if groups[p]["maximize"] else p.grad for p in params))
        moments = [Bounded.cat([self._moment(param, name) for param in params]) for name in MOMENTS]
        self.optimizer.step()
        steps = flat(self.optimizer.state[param]["step"].double().expand(param.shape) for param in params)
        bound, moments = adamw(start, moments, grad, steps, settings)
        for name, moment in zip(MOMENTS, moments, strict=True):
            for param, error in zip(params, moment.error.split([param.numel() for param in params]), strict=True):
                self._errors[param, name] = error
        return flat(params), bound

    def load(self, state_dict):
        self.optimizer.load_state_dict(copy.deepcopy(state_dict))
        self._errors.clear()

    def judge_groups(self, groups):
        if len(groups) != len(self.optimizer.param_groups):
            raise Mismatch(f"there are {len(groups)} groups, but AdamW has {len(self.optimizer.param_groups)}")
        for number, (group, expected) in enumerate(zip(groups, self.optimizer.param_groups, strict=True)):
            for key, value in expected.items():
                is_judged = key != "params" and (key in group or key not in _OPTIONAL)
                if is_judged and _plain(group.get(key)) != _plain(value):
                    raise Mismatch(f"{key} of group {number} is {group.get(key)!r}, but AdamW's is {value!r}")

    def judge_saved(self, saved):
        """Returns the saved entry of each parameter that has been stepped, by index."""
        self.judge_groups(saved["param_groups"])
        keys, stepped = [key for group in saved["param_groups"] for key in group["params"]], {}
        for index, (param, key) in enumerate(zip(self.params, keys, strict=True)):
            entry, expected = saved["state"].get(key, {}), self.optimizer.state.get(param, {})
            step, expected_step = (int(state.get("step", 0)) for state in (entry, expected))
            if step != expected_step:
                raise Mismatch(f"the saved step of parameter {index} is {step}, but AdamW's is {expected_step}")
            if step:
                stepped[index] = entry
                for name in filter(expected.__contains__, MOMENTS):
                    bound = self._moment(param, name).moved(lambda tensor, like=param: tensor.view(like.shape))
                    what = f"the saved {name} of parameter {index}"
                    assert_within(what, entry.get(name), bound.value, bound, torch.float32)
        return stepped

    def _moment(self, param, name):
        state = self.optimizer.state.get(param, {})
        exact = Bounded.exact(state.get(name, torch.zeros_like(param)).flatten().clone())
        return Bounded(exact.value, self._errors.get((param, name), exact.error)) if name in state else exact
