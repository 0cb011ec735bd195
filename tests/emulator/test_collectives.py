"""HCCL over gloo."""

import weakref

import pytest
import torch
import torch.distributed as dist

from conformance.emulator import RaceError, RefusedError
from conformance.emulator.device import memory

pytestmark = [pytest.mark.emulator, pytest.mark.ranks(2)]


def mine(dtype=torch.float32):
    """[0, 1, 2, 3] on rank 0, and [10, 11, 12, 13] on rank 1."""
    return (torch.arange(4) + 10 * dist.get_rank()).to(dtype).to("npu")


def every_collective(subject):
    rank, seen = dist.get_rank(), {"backend": dist.get_backend()}

    def note(name, output, *arguments, function=None, **options):
        (function or getattr(dist, name))(output, *arguments, **options)
        seen[name] = torch.cat(output).tolist() if isinstance(output, list) else output.tolist()

    def empty(count):
        return torch.empty(count, device="npu")

    note("all_reduce", mine(torch.int16))
    note("mean", mine(), dist.ReduceOp.AVG, function=dist.all_reduce)
    note("any", mine(torch.bool), function=dist.all_reduce)
    note("reduce", mine(), 1, dist.ReduceOp.MIN)
    note("broadcast", mine(), 1)
    note("all_gather", [empty(1), empty(2)], mine()[: rank + 1])
    note("all_gather_into_tensor", whole := mine(), whole[2 * rank :][:2])
    note("reduce_scatter_tensor", (whole := mine())[2 * rank :][:2], whole)
    note("reduce_scatter", empty(2), list(mine().chunk(2)))
    note("scatter", empty(2), list(mine().chunk(2)) if rank else None, 1)
    note("all_to_all", [empty(2), empty(2)], list(mine().chunk(2)))
    note("all_to_all_single", empty([1, 7][rank]), mine(), [[0, 1], [4, 3]][rank], [[0, 4], [1, 3]][rank])
    pair = [dist.P2POp(dist.isend, mine(), 1 - rank), dist.P2POp(dist.irecv, received := empty(4), 1 - rank)]
    for work in dist.batch_isend_irecv(pair):
        work.wait()
    seen["received"], seen["objects"] = received.tolist(), [None, None]
    dist.all_gather_object(seen["objects"], {"rank": rank})
    dist.barrier()
    return seen


@pytest.mark.parametrize("chip", ["a2", "950"])  # torch_npu batches sends differently on the 950.
def test_collectives_and_sends_move_the_right_values(on_chip, chip):
    first, second = on_chip(chip).run(every_collective)
    shared = {
        "backend": "hccl",
        "all_reduce": [10, 12, 14, 16],
        "mean": [5, 6, 7, 8],
        "any": [True] * 4,
        "reduce": [0, 1, 2, 3],
        "broadcast": [10, 11, 12, 13],
        "all_gather": [0, 10, 11],
        "all_gather_into_tensor": [0, 1, 12, 13],
        "objects": [{"rank": 0}, {"rank": 1}],
    }
    by_rank = {
        "reduce_scatter_tensor": ([10, 12], [14, 16]),
        "reduce_scatter": ([10, 12], [14, 16]),
        "scatter": ([10, 11], [12, 13]),
        "all_to_all": ([0, 1, 10, 11], [2, 3, 12, 13]),
        "all_to_all_single": ([10], [0, 1, 2, 3, 11, 12, 13]),
        "received": ([10, 11, 12, 13], [0, 1, 2, 3]),
    }
    assert first == shared | {name: values[0] for name, values in by_rank.items()}
    assert second == shared | {name: values[1] for name, values in by_rank.items()}


def use_before_the_wait(subject):
    source, gathered = mine(), torch.zeros(8, device="npu")
    work = dist.all_gather_into_tensor(gathered, source, async_op=True)
    assert memory.host(gathered).isnan().all()
    assert source.sum() > 0
    for early in (gathered[:1].sum, source.zero_):
        with pytest.raises(RaceError, match=r"(?s)wait\(\).*all_gather at .*test_collectives.*later"):
            early()
    work.wait()
    with torch.npu.stream(torch.npu.Stream()):
        with pytest.raises(RaceError):
            gathered.sum()
        work.wait()
        return gathered.tolist()


def test_an_asynchronous_result_appears_only_at_its_wait(ranks):
    assert ranks.run(use_before_the_wait) == [[0, 1, 2, 3, 10, 11, 12, 13]] * 2


def wait_indirectly(subject):
    chained, synchronized, polled, emptied = mine(), mine(), mine(), mine()
    dist.all_reduce(chained, async_op=True)
    dist.all_reduce(chained, async_op=True).wait()
    dist.all_reduce(synchronized, async_op=True)
    torch.npu.synchronize()
    work = dist.all_reduce(polled, async_op=True)
    while not work.is_completed():
        pass
    work = dist.all_reduce(emptied, async_op=True)
    emptied.untyped_storage().resize_(0)
    bystander = torch.zeros(4, device="npu")
    work.wait()
    forgotten = weakref.ref(tensor := mine())
    dist.all_reduce(tensor, async_op=True)
    torch.npu.synchronize()
    del tensor
    assert forgotten() is None
    return [each[0].item() for each in (chained, synchronized, polled, bystander)]


def test_what_orders_a_collective_on_a_device_does_here(ranks):
    assert ranks.run(wait_indirectly) == [[20, 10, 10, 0]] * 2


def break_the_limits(subject):
    doubles = torch.ones(2, dtype=torch.float64).to("npu")
    for call, reason in [
        (lambda: dist.all_reduce(doubles), "float64"),
        (lambda: dist.reduce(mine(torch.uint8), 0), "uint8"),
        (lambda: dist.all_reduce(mine(torch.int32), dist.ReduceOp.BOR), "BOR"),
        (lambda: dist.broadcast(mine()[::2], 0), "contiguous"),
        (lambda: dist.all_to_all_single(mine()[0], mine()[0]), "0-d"),
        (lambda: dist.recv(mine()), "any source"),
        (lambda: dist.all_gather_into_tensor(mine(), mine()), "pieces"),
        (lambda: dist.all_reduce(mine()) if dist.get_rank() else dist.all_gather([mine(), mine()], mine()), "another"),
        (lambda: dist.broadcast(torch.ones(2 + dist.get_rank(), device="npu"), 0), "another size"),
        (lambda: dist.broadcast(torch.ones(64 if dist.get_rank() else 5000, device="npu"), 0), "another size"),
        (lambda: dist.all_reduce(torch.ones(5000 + dist.get_rank(), device="npu")), "another size"),
    ]:
        with pytest.raises(RefusedError, match=reason):
            call()
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(1), group=dist.new_group(backend="hccl"))
    dist.broadcast(doubles, 0)
    dist.all_reduce(many := torch.ones(5000, device="npu"))  # Nothing that was refused is left to match it.
    assert many.eq(2).all()
    if dist.get_rank():
        with pytest.raises(RefusedError, match="another size"):
            dist.recv(mine()[:2], 0)
    else:
        dist.send(mine(), 1)


def test_hccls_limits_are_refused(on_chip):
    on_chip("a2").run(break_the_limits)


def sum_doubles(subject):
    doubles = torch.ones(2, dtype=torch.float64).to("npu")
    dist.all_reduce(doubles)
    return torch.npu.get_device_name(), doubles.tolist()


def test_the_950_reduces_doubles(on_chip):
    assert on_chip("950").run(sum_doubles) == [("Ascend950PR_9599", [2, 2])] * 2


def data_parallel_gradient(subject):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to("npu"))
    for _ in range(2):
        model(mine()).sum().backward()
    return model.module.weight.grad.tolist()


def test_callers_in_cpp_are_served(ranks):
    assert ranks.run(data_parallel_gradient) == [[[10, 12, 14, 16]]] * 2
