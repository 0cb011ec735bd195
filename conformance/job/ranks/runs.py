"""A small job in the training harness's terms."""

import torch

from conformance.job.spec import Spec
from conformance.training import Layout, Model, Run

# Several buckets even in a small model, as there are at full size.
_BUCKET_SIZE = 20_000


def run_of(job: Spec, seed: int) -> Run:
    config = {"num_query_groups": job.query_groups, "kv_channels": job.head_size, **job.config}
    if job.experts:
        config |= {
            "moe_router_topk": job.top_k,
            "moe_ffn_hidden_size": job.expert_ffn,
            "moe_shared_expert_intermediate_size": job.shared_ffn or None,
            "moe_layer_freq": job.moe_frequency,
        }
    gpt = dict(job.gpt)
    if job.positions and gpt["position_embedding_type"] == "rope":
        # YaRN stretches by this.
        gpt["max_sequence_length"] = job.positions
    if job.is_latent:
        config |= {
            "multi_latent_attention": True,
            "max_position_embeddings": job.positions or job.sequence,
            **job.latent,
        }
    model = Model(
        layers=job.layers,
        hidden=job.hidden,
        heads=job.heads,
        ffn=job.ffn,
        experts=job.experts,
        dispatcher=job.dispatcher,
        norm=job.norm,
        activation=job.activation,
        bias=job.bias,
        tied_embeddings=job.tied_embeddings,
        vocabulary=job.vocabulary,
        sequence=job.sequence,
        dtype=getattr(torch, job.dtype),
        config=config,
        gpt=gpt,
        packed=job.packed,
    )
    return Run(
        Layout(
            job.tp, job.pp, job.virtual_stages, job.ep, job.expert_tp, job.cp, sequence_parallel=job.sequence_parallel
        ),
        model,
        options=job.options.given(),
        optimizer=job.optimizer,
        distributed=job.distributed,
        bucket_size=_BUCKET_SIZE,
        microbatches=max(job.pp, 2),
        microbatch_size=job.microbatch_size,
        seed=seed,
        ddp_config=job.ddp,
        # A dynamic scale starts so high that the first steps are all skipped.
        optimizer_config={**job.update, "loss_scale": 1.0} if job.dtype == "float16" else job.update,
    )
