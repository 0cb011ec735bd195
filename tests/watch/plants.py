"""Puts a NaN or Inf into a module, as a user's fault would."""

import math

import torch


def spoiled(tensor, value=math.nan):
    error = torch.zeros(tensor.numel(), dtype=tensor.dtype, device=tensor.device)
    error[-1:] = value
    return tensor + error.view(tensor.shape)


def _on_first(result, change):
    return (change(result[0]), *result[1:]) if isinstance(result, tuple) else change(result)


def in_output(module, value=math.nan):
    return module.register_forward_hook(lambda _, args, result: _on_first(result, lambda y: spoiled(y, value)))


def in_output_gradient(module, value=math.inf):
    def hooked(output):
        if output.requires_grad:
            output.register_hook(lambda grad: spoiled(grad, value))
        return output

    return module.register_forward_hook(lambda _, args, result: _on_first(result, hooked))


def in_weight_gradient(module, value=math.inf):
    return module.weight.register_hook(lambda grad: spoiled(grad, value))


def in_weight(module, value=math.nan):
    weight = module.weight.data
    getattr(weight, "_local_tensor", weight).view(-1)[0] = value


def place(found):
    return found and (found.step, found.rank, found.module, found.phase)
