"""The reference computed in fp64, and rounded once."""

import torch

import mindspeed_ref
from conformance.faults.rewrites import fewer_roundings
from conformance.faults.rewrites.rounded_once import rounded_once

attend = rounded_once(mindspeed_ref.attend, torch.float64)
rotate = rounded_once(mindspeed_ref.rotate, torch.float64)
swiglu = rounded_once(mindspeed_ref.swiglu, torch.float64)
grouped_mlp = rounded_once(mindspeed_ref.grouped_mlp, torch.float64)
norm_linear = rounded_once(mindspeed_ref.norm_linear, torch.float64)
MasterAdamW = fewer_roundings.MasterAdamW
