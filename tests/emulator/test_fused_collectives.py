"""The models of matmuls that are fused with a collective."""

import pytest
import torch
import torch.distributed as dist

from conformance.emulator import RefusedError

pytestmark = pytest.mark.emulator
npu = torch.ops.npu


def integers(seed, *shape):
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(seed)).half()


def comm_name(group):
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(dist.get_rank())


def tensor_parallel(subject):
    rank, group = dist.get_rank(), dist.new_group()
    name, x, weight = comm_name(group), integers(rank, 4, 256).to("npu"), integers(9, 256, 3).to("npu")
    results = [*npu.npu_all_gather_base_mm(x, weight, name, 2), npu.npu_mm_reduce_scatter_base(x, weight, name, 2)]
    for arguments, options, reason in [
        ((x[:, :8], weight[:8], name, 2), {}, "256"),
        ((x.float(), weight.float(), name, 2), {}, "float32"),
        ((x, weight, name, 2), {"bias": weight[0] + 5}, "bias"),
        ((x, weight, name, 4), {}, "2 ranks"),
        ((x, weight, "made up", 2), {}, "no communicator"),
        ((x, weight, comm_name(dist.group.WORLD), 2), {}, "share one"),
    ]:
        with pytest.raises(RefusedError, match=reason):
            npu.npu_all_gather_base_mm(*arguments, **options)
    dist.destroy_process_group(group)
    with pytest.raises(RefusedError, match="no communicator"):
        npu.npu_all_gather_base_mm(x, weight, name, 2)
    npu.npu_all_gather_base_mm(x, weight, comm_name(successor := dist.new_group()), 2)
    dist.destroy_process_group(successor)
    return [each.cpu() for each in results]


@pytest.mark.ranks(2)
def test_gather_and_scatter_matmuls(on_chip):
    inputs, weight = [integers(rank, 4, 256) for rank in range(2)], integers(9, 256, 3)
    for rank, (product, gathered, scattered) in enumerate(on_chip("a2").run(tensor_parallel)):
        assert torch.equal(gathered, torch.cat(inputs))
        assert torch.equal(product, torch.cat(inputs) @ weight)
        assert torch.equal(scattered, (sum(inputs) @ weight).chunk(2)[rank])


RANKS, EXPERTS, WIDTH = 8, 2, 64
# [from rank, to rank and its expert]. Enough rows of this width make the 2 MB that each card must move.
COUNTS = torch.randint(1024, 1100, (RANKS, RANKS * EXPERTS), generator=torch.Generator().manual_seed(0))


def there_and_back(subject):
    rank, name = dist.get_rank(), comm_name(dist.group.WORLD)
    sent, received = COUNTS[rank].tolist(), COUNTS[:, rank * EXPERTS :][:, :EXPERTS].flatten().tolist()
    x = integers(rank, sum(sent), WIDTH).to("npu")
    # Expert e multiplies by e + 1.
    factors = torch.arange(EXPERTS) + rank * EXPERTS + 1
    weight = (factors.view(-1, 1, 1) * torch.eye(WIDTH)).half().to("npu")
    y, shared, tokens = npu.npu_alltoallv_gmm(x, weight, name, RANKS, sent, received, permute_out_flag=True)
    back, _ = npu.npu_gmm_alltoallv(y, weight, name, RANKS, received, sent, trans_gmm_weight=True)
    assert shared is None
    assert torch.equal(
        tokens[:4].cpu(), integers(0, int(COUNTS[0].sum()), WIDTH)[COUNTS[0, : rank * EXPERTS].sum() :][:4]
    )
    squares = (torch.arange(RANKS * EXPERTS) + 1).square().repeat_interleave(COUNTS[rank])
    assert torch.equal(back.cpu(), x.cpu() * squares[:, None])
    with pytest.raises(RefusedError, match="2 MB"):
        npu.npu_alltoallv_gmm(x[:16], weight, name, RANKS, [1] * 16, [1] * 16)


@pytest.mark.ranks(RANKS)
@pytest.mark.depth("default")
def test_tokens_reach_their_experts_and_return(on_chip):
    on_chip("a3").run(there_and_back)
