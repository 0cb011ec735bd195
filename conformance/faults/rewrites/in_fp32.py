"""The reference computed in fp32, and rounded once."""

import torch

import mindspeed_ref
from conformance.faults.rewrites.rounded_once import rounded_once

attend = rounded_once(mindspeed_ref.attend, torch.float32)
rotate = rounded_once(mindspeed_ref.rotate, torch.float32)
swiglu = rounded_once(mindspeed_ref.swiglu, torch.float32)
grouped_mlp = rounded_once(mindspeed_ref.grouped_mlp, torch.float32)
norm_linear = rounded_once(mindspeed_ref.norm_linear, torch.float32)
