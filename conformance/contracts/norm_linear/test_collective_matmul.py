"""`--use-ascend-mc2`: the same formula, with each collective fused into the matmul beside it."""

from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.bounds import Bounded
from conformance.bounds.norm_linear import summed_over_ranks
from conformance.compare import assert_within
from conformance.contract import contract
from conformance.contracts.norm_linear.cases import FEATURE, Case, subsets
from conformance.contracts.norm_linear.layers import building, layer_for, run_layer
from conformance.contracts.norm_linear.parallel import Sharded, as_a_layer, sharded_cases
from conformance.differentiate import poisoned_memory
from conformance.strategies import Fill, fills, float_dtypes, sizes
from conformance.training import Layout, Model
from mindspeed_npu.backends import kernel_usage, portable_only
from mindspeed_npu.megatron.layernorm_linear.row import OverlappedRowParallelLinear

MC2 = {"use_ascend_mc2": True}
# Both of its contracted axes are long enough for the vendor's operators.
WIDE = Case(leading=(3, 2), width=256, out=257, norm="layer")


def run_column(subject, case):
    layer, x, upstream = layer_for(subject, case, MC2)
    before = kernel_usage()
    with poisoned_memory():
        results = run_layer(layer, x, upstream)
    return results, {use.kernel for use in kernel_usage() - before}


@contract(
    FEATURE,
    ranks=(2, 4, 8),
    cases=lambda world: sharded_cases(world, sequence_parallel=st.just(True), tp=st.none()).map(as_a_layer),
    always=[Sharded(share, True) for share in (WIDE, replace(WIDE, frozen=("weight",)), replace(WIDE, leading=(0, 2)))],
    examples=6,
)
def test_the_column_parallel_layer(ranks, case):
    results, kernels = zip(*ranks.run(run_column, case), strict=True)
    case.judge(results)
    assert all("linear.all_gather_matmul" in used for used in kernels)


def row_operands(case, world):
    rows, width, out, dtype, fill, _ = case
    shapes = ((rows * world, 2, width * world), (out, width * world), (out,), (rows * world, 2, out))
    return [fill.make(shape, dtype, salt=salt) for salt, shape in enumerate(shapes)]


def run_row(subject, case):
    world, rank = torch.distributed.get_world_size(), torch.distributed.get_rank()
    x, weight, bias, upstream = row_operands(case, world)
    with building(subject, Layout(tp=world), Model(heads=8, dtype=x.dtype)) as config:
        keywords = {"bias": True, "input_is_parallel": True, "skip_bias_add": False}
        layer = OverlappedRowParallelLinear(
            *weight.t().shape, config=config, init_method=config.init_method, **keywords
        )
    layer.weight.data.copy_(weight.tensor_split(world, 1)[rank])
    layer.bias.data.copy_(bias)
    layer.weight.requires_grad_("weight" not in case[-1])
    x = subject.place(x.tensor_split(world, 2)[rank]).requires_grad_("x" not in case[-1])
    with poisoned_memory():
        return run_layer(layer, x, subject.place(upstream.tensor_split(world)[rank]))


@contract(
    FEATURE,
    ranks=(2, 4, 8),
    cases=st.tuples(sizes(9), sizes(20, 1), sizes(20, 1), float_dtypes(), fills(), subsets(("x", "weight"))),
    always=[(3, 256, 257, torch.bfloat16, Fill(), frozen) for frozen in ((), ("weight",))],
    examples=6,
)
def test_the_row_parallel_layer(ranks, case):
    results, dtype = ranks.run(run_row, case), case[3]
    x, weight, bias, grad = (
        Bounded.exact(tensor.flatten(0, 1) if tensor.dim() == 3 else tensor)
        for tensor in row_operands(case, ranks.size)
    )
    expected = {
        "output": (0, summed_over_ranks(x, weight.transposed(), ranks.size, dtype) + bias),
        "x.grad": (-1, grad @ weight),
        "weight.grad": (-1, grad.transposed() @ x),
    }
    for name, (axis, bound) in expected.items():
        if name.removesuffix(".grad") not in case[-1]:
            joined = torch.cat([result[name] for result in results], axis).flatten(0, -2)
            assert_within(name, joined, bound.value, bound.rounded(dtype), dtype)


class Schedule(TorchDispatchMode):
    """Lists the matmuls, and where each transfer starts and is waited for."""

    def __init__(self):
        super().__init__()
        self.events = []

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.events.append("matmul")
        elif func.namespace == "c10d" and "recv" not in func.__name__:
            self.events.append("start")
        return func(*args, **(kwargs or {}))

    def __enter__(self):
        self._patch, wait = pytest.MonkeyPatch(), torch.distributed.Work.wait

        def recorded_wait(work, *args, **kwargs):
            # A step of the ring waits for its send and its receive together.
            if self.events[-1] != "wait":
                self.events.append("wait")
            return wait(work, *args, **kwargs)

        self._patch.setattr(torch.distributed.Work, "wait", recorded_wait)
        return super().__enter__()

    def __exit__(self, *details):
        self._patch.undo()
        return super().__exit__(*details)


def record(subject, case, options):
    layer, x, upstream = layer_for(subject, case, options)
    with portable_only():
        with Schedule() as forward:
            output, _ = layer(x)
        with Schedule() as backward:
            output.backward(upstream)
    return " ".join(forward.events), " ".join(backward.events)


@contract(FEATURE, ranks=(2, 4), devices=("cpu",))
def test_a_matmul_runs_during_every_transfer(ranks):
    trained, frozen = (Sharded(Case(norm="layer", frozen=names), True) for names in ((), ("weight",)))
    steps = ranks.size - 1
    for forward, backward in ranks.run(record, trained, MC2):
        assert forward == "start matmul wait " * steps + "matmul"
        # The gather hides behind the input's gradient, and the reduce-scatter behind the weight's.
        assert backward == "start matmul start wait matmul wait"
    for _, backward in ranks.run(record, frozen, MC2):
        assert backward == "matmul" + " start matmul wait" * steps
    for _, backward in ranks.run(record, replace(trained, sequence_parallel=False), {}):
        assert backward == "matmul start matmul wait"
