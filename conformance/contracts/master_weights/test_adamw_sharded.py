"""`MasterAdamW` under FSDP2, and its checkpoints on another number of ranks."""

import torch
import torch.distributed as dist

from conformance import tolerances
from conformance.compare import assert_identical, assert_saving
from conformance.contract import contract
from conformance.contracts.master_weights.judge import Judge
from conformance.contracts.master_weights.memory import held_bytes
from conformance.ranks.groups import subgroup
from conformance.strategies import Fill

NAMES = ("master-weights", "MasterAdamW")
SETTINGS = {"lr": 0.03, "betas": (0.8, 0.9)}
# Over four ranks: uneven shards, one empty shard, three empty shards, and shards that end inside a word of carries.
PARAMS = (((7, 5), torch.bfloat16), ((3, 9), torch.bfloat16), ((1,), torch.bfloat16), ((4099,), torch.bfloat16))
PARAMS += (((5,), torch.float32), ((6, 3), torch.float16))


class Weights(torch.nn.Module):
    """Its gradients are small multiples of 1/8, which every reduction over ranks keeps exactly."""

    def __init__(self, subject, shape, dtype, seed):
        super().__init__()
        self.weight = torch.nn.Parameter(subject.place(Fill(seed).make(shape, dtype)))

    def gradient(self, step):
        return (Fill(100 + step).make(self.weight.shape, torch.float32) * 8).round().to(self.weight.dtype) / 8

    def forward(self, step):
        return (self.weight * self.gradient(step).to(self.weight.device)).float().sum()


def model_of(subject, seed=0):
    return torch.nn.ModuleList(Weights(subject, shape, dtype, seed) for shape, dtype in PARAMS)


def mesh_of(subject, layout):
    from torch.distributed.device_mesh import DeviceMesh

    if layout in ("2 ranks", "4 ranks"):
        return DeviceMesh.from_group(subgroup(int(layout[0])), subject.device.type)
    groups, names = [subgroup(2, stride=2), subgroup(2)], ("outer", "inner")
    return DeviceMesh.from_group(groups, subject.device.type, [[0, 1], [2, 3]], mesh_dim_names=names)


class Sharded:
    def __init__(self, subject, layout, seed, compress_state):
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        self.model, mesh = model_of(subject, seed), mesh_of(subject, layout)
        # FSDP2 averages fp16 by a sum and a division. Otherwise it asks for a mean, and torch 2.7's Gloo gives the sum.
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float16)
        for layer in self.model:
            if layout == "2-D":
                # As tensor parallelism leaves it.
                placement = Shard(1) if layer.weight.dim() > 1 else Replicate()
                # Each rank cuts its own shard. An uneven one that torch 2.7 scatters has gaps, which FSDP2 refuses.
                weight = distribute_tensor(layer.weight.detach(), mesh["inner"], [placement], src_data_rank=None)
                layer.weight = torch.nn.Parameter(weight)
            fully_shard(layer, mesh=mesh["outer"] if layout == "2-D" else mesh, mp_policy=policy)
        self.layout, self.mesh = layout, mesh
        self.optimizer = subject.impl.MasterAdamW(self.model.parameters(), **SETTINGS, compress_state=compress_state)

    def masters(self):
        return [self.optimizer.master(param).full_tensor().cpu() for param in self.model.parameters()]

    def whole_state(self):
        state = self.optimizer.state_dict()["state"]
        names = ("master", "exp_avg", "exp_avg_sq")
        return {f"{name} {index}": entry[name].full_tensor().cpu() for index, entry in state.items() for name in names}

    def backward(self, step):
        from torch.distributed.tensor import DTensor, Partial

        # Torch 2.7's backward pass of HSDP needs events, which the CPU lacks.
        lacks_backward = self.layout == "HSDP" and self.mesh.device_type == "cpu" and torch.__version__ < "2.8"
        for layer in self.model:
            if self.layout != "2-D" and not lacks_backward:
                layer(step).backward()
                continue
            # Sequence parallelism hands a norm's gradient over as partial sums.
            share = (layer.gradient(step) / self.mesh.size()).to(layer.weight.device)
            layer.weight.grad = DTensor.from_local(share, layer.weight.device_mesh, [Partial()] * 2)

    def train(self, step, judges):
        before = self.masters()
        self.backward(step)
        self.optimizer.step()
        self.optimizer.zero_grad()
        for index, (layer, judge, master) in enumerate(zip(self.model, judges, self.masters(), strict=True)):
            judge.judge(f"master {index} on {self.layout}", before[index], layer.gradient(step), master)
            assert_identical(f"weight {index}", layer.weight.detach().full_tensor(), master.to(layer.weight.dtype))


def reshard(subject, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    groups = {size: subgroup(size) for size in (2, 4)}
    # Both pairs of ranks run the same job, and the first saves it.
    run, judges = Sharded(subject, "2 ranks", 0, True), [Judge(shape, SETTINGS) for shape, _ in PARAMS]
    run.train(0, judges)
    for step, layout in enumerate(("4 ranks", "HSDP", "2-D", "2 ranks"), 1):
        run.train(step, judges)
        expected, saved = run.whole_state(), get_optimizer_state_dict(run.model, run.optimizer)
        if dist.get_rank() < run.mesh.size():
            dcp.save(saved, checkpoint_id=folder / layout, process_group=groups[run.mesh.size()])
        dist.barrier()
        run = Sharded(subject, layout, step, compress_state=step % 2 == 1)
        dcp.load(loaded := get_optimizer_state_dict(run.model, run.optimizer), checkpoint_id=folder / layout)
        set_optimizer_state_dict(run.model, run.optimizer, loaded)
        for name, values in run.whole_state().items():
            assert_identical(f"{name}, loaded on {layout}", values, expected[name])
    run.train(9, judges)


def share_of_a_shard(subject):
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh, shape = mesh_of(subject, "4 ranks"), (2048, 320)

    def spread(salt):
        return distribute_tensor(subject.place(Fill().make(shape, torch.bfloat16, salt=salt)), mesh, [Shard(0)])

    param = spread(0).requires_grad_()
    param.grad = spread(1)

    def stepped():
        optimizer = subject.impl.MasterAdamW([param], compress_state=True)
        optimizer.step()
        return optimizer

    # The first use leaves tables of the codec behind.
    stepped()
    count = param.to_local().numel()
    baseline, measured = 8 * count, held_bytes(subject, stepped) - tolerances.RESIDUAL_BYTES_PER_PARAMETER * count
    assert measured > 0, "the meter missed the shard's state"
    at_most = tolerances.OPTIMIZER_STATE_SHARE
    assert_saving(subject, "compression", "a shard's moments", baseline=baseline, measured=measured, at_most=at_most)


@contract(*NAMES, ranks=4, depth="default")
def test_fsdp2_trains_and_its_checkpoint_moves_between_meshes(ranks, tmp_path):
    ranks.run(reshard, tmp_path)


@contract("compression", ranks=4, depth="default")
def test_a_rank_holds_only_its_shard_compressed(ranks):
    ranks.run(share_of_a_shard)
