"""Under DDP, FSDP2 and DTensor's tensor parallelism, the ranks' pieces add up to what one rank has."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from conformance.locate import Phase, Point
from conformance.locate.layouts.placement import Cut, Sharding, piece_of, within
from tests.locate.pieces import assembled, collecting, compared

SAMPLES, LENGTH, HIDDEN, VOCABULARY = 4, 6, 8, 11


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        # Half of the inner width is the hidden one, so shapes alone do not tell a shard from a replica.
        self.norm, self.act = nn.LayerNorm(HIDDEN), nn.SiLU()
        self.gate, self.up = nn.Linear(HIDDEN, 2 * HIDDEN), nn.Linear(HIDDEN, 2 * HIDDEN)
        self.down = nn.Linear(2 * HIDDEN, HIDDEN)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(self.act(self.gate(normed)) * self.up(normed))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.turn = nn.Embedding(VOCABULARY, HIDDEN), nn.Tanh()
        self.layers, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(HIDDEN, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens)
        # It has no samples, so every rank has it again.
        self.turn(torch.arange(LENGTH * 1.0, device=x.device).view(1, LENGTH, 1))
        for block in self.layers:
            x = block(x)
        return self.head(x)


def repair_averaging(model, mesh, device):
    """The reduce-scatter of torch 2.7's gloo sums when it is asked to average."""
    mean = torch.empty(1, device=device)
    dist.reduce_scatter_tensor(mean, torch.ones(mesh.size(), device=device), dist.ReduceOp.AVG, mesh.get_group())

    def divide(param):
        param.grad /= mean.item()

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(divide)


def parallel(subject, how):
    """The model to call, the one to show, and this rank's samples of a batch."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

    model, world, kinds = Net().to(subject.device), dist.get_world_size(), how.split()
    tp = 2 if {"tp", "sp"} & set(kinds) else 1
    mesh = init_device_mesh(subject.device.type, (world // tp, tp), mesh_dim_names=("dp", "tp"))
    if tp > 1:
        stream = Shard(1) if "sp" in kinds else Replicate()
        plan = {f"layers.*.{name}": ColwiseParallel(input_layouts=stream) for name in ("gate", "up")}
        plan |= {"layers.*.down": RowwiseParallel(output_layouts=stream)}
        plan |= {"embed": ColwiseParallel(output_layouts=stream)}
        plan |= {"head": ColwiseParallel(input_layouts=stream, output_layouts=Replicate())}
        plan |= {"layers.*.norm": SequenceParallel(use_local_output=True)} if "sp" in kinds else {}
        parallelize_module(model, mesh["tp"], plan)
    if "fsdp" in kinds:
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh["dp"])
        repair_averaging(model, mesh["dp"], subject.device)
    called = nn.parallel.DistributedDataParallel(model) if "ddp" in kinds else model
    own = slice(None) if "repeated" in kinds else slice(mesh["dp"].get_local_rank(), None, world // tp)
    return called, model if "hidden" in kinds else called, own


def tokens(batch):
    return torch.randint(VOCABULARY, (SAMPLES, LENGTH), generator=torch.Generator().manual_seed(batch))


def one_batch(subject, how):
    called, shown, own = parallel(subject, how)
    with collecting(shown) as pieces:
        called(tokens(0)[own].to(subject.device)).square().mean().backward()
    return pieces


def check(ranks, layouts):
    expected = replace(ranks, size=1).run(one_batch, "")
    for how in layouts:
        _, different, left_out = compared(ranks.run(one_batch, how), expected)
        assert not different, how
        unknown = ("turn", "act") if "tp" in how or "sp" in how else ("turn",)
        assert [point for point in left_out if not point.module.endswith(unknown)] == [], how


@pytest.mark.ranks(2)
@pytest.mark.depth("default")
def test_pieces_add_up_to_one_ranks_tensors(ranks):
    check(ranks, ["ddp", "hidden ddp", "fsdp", "tp", "sp"])


@pytest.mark.ranks(4)
@pytest.mark.depth("deep")
def test_fsdp_over_tensor_parallelism(ranks):
    check(ranks, ["fsdp tp", "fsdp sp"])


class Awkward(nn.Module):
    """Positions come first, or else a recurrent state's layers do, and one activation serves a varying set of rows."""

    def __init__(self, batch_first):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.act = nn.Embedding(VOCABULARY, HIDDEN), nn.Tanh()
        self.recurrent = nn.GRU(HIDDEN, HIDDEN, num_layers=2, batch_first=batch_first)

    def forward(self, tokens):
        x = self.embed(tokens)
        for token in tokens.unique():
            self.act(x[tokens == token][:1])
        return self.recurrent(x)[0]


@pytest.mark.parametrize("batch_first", [False, True])
def test_another_deal_of_the_samples_changes_nothing_that_is_placed(batch_first):
    def pieces(microbatches):
        model = Awkward(batch_first)
        with collecting(model) as found:
            for rows in microbatches:
                model(rows if batch_first else rows.T).square().mean().backward()
        return [found]

    same, different, _ = compared(pieces(tokens(0).chunk(2)), pieces([tokens(0)[0::2], tokens(0)[1::2]]))
    assert not different
    assert Point(Phase.FORWARD, "recurrent", "output") in same


@pytest.mark.parametrize("transposed", [False, True])
def test_any_cut_of_a_padded_parameter_into_runs_adds_up(transposed):
    whole, point = torch.arange(24.0).view(8, 3) + 1, Point(Phase.WEIGHTS, "", "weight")
    for end in range(13):
        pieces = []
        for rank, rows in enumerate(whole.chunk(2)):
            piece = piece_of(point, rows, Sharding((Cut(0, rank, 2),), padding=(0, 6)))
            for run in (range(end // 2), range(end // 2, end), range(end, 12)):
                pieces.append(list(within(piece, (3, 4) if transposed else (4, 3), run, transposed)))
        assert torch.equal(assembled(pieces)[point][0].float(), whole[:6])
