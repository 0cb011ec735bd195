"""A model of one dense and one expert parameter, under Megatron's DDP and optimizer."""

import torch


def model_and_optimizer(config, size=128, by_keyword=False):
    from megatron.core import distributed, optimizer
    from megatron.training import get_args

    args, model = get_args(), torch.nn.Module()
    for name in ("dense", "expert"):
        ones = torch.ones(1, size, dtype=config.params_dtype, device=torch.cuda.current_device())
        model.register_parameter(name, torch.nn.Parameter(ones))
    model.expert.allreduce, model.config = False, config
    options = {"use_distributed_optimizer": args.use_distributed_optimizer}
    model = distributed.DistributedDataParallel(
        config, distributed.DistributedDataParallelConfig(True, **options), model
    )
    settings = optimizer.OptimizerConfig(lr=2**-8, weight_decay=0, bf16=True, loss_scale=args.loss_scale, **options)
    build = optimizer.get_megatron_optimizer
    return model, build(config=settings, model_chunks=[model]) if by_keyword else build(settings, [model])


def step(model, optimizer, gradient):
    for parameter in model.parameters():
        parameter.main_grad.copy_(gradient)
    optimizer.step()
    return torch.cat([parameter.detach() for parameter in model.parameters()])
