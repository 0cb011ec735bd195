"""A dense GPT with RMSNorm as one plain formula, on a job's whole weights and batch, to which any layout is held."""

from functools import partial

import torch
import torch.nn.functional as F

from conformance.compare import allowed_training_error, assert_share, rms
from conformance.training import Job, batches
from conformance.training.formulas import rotary
from mindspeed_npu.megatron.features import Options
from mindspeed_ref.models import latent_attention, mtp

# Small, with every width different.
LATENT = {
    "multi_latent_attention": True,
    "q_lora_rank": 24,
    "kv_lora_rank": 20,
    "qk_head_dim": 10,
    "qk_pos_emb_head_dim": 8,
    "v_head_dim": 12,
    "qk_layernorm": True,
}
# The ramp then spans the four pairs of a head.
YARN = {
    "rope_scaling_type": "yarn",
    "rope_scaling_factor": 40.0,
    "rope_scaling_original_max_position_embeddings": 4096,
    "rope_scaling_mscale": 1.0,
    "rope_scaling_mscale_all_dim": 0.707,
}
DEEPSEEK = {"mindspeed_llm_spec": "deepseek_spec", **YARN}


class Plain:
    def __init__(self, job, weights):
        self.run, self.config, self.weights = job.run, job.config, weights
        self.positions = rotary.expected(job.run, job.config)

    def loss(self, rows):
        noops = Options.from_names(self.run.options).noops()
        run, weights, layers = self.run, self.weights, range(self.run.model.layers - len(noops))
        tokens, labels, counted = rows[:, :-1], rows[:, 1:], batches.loss_mask(run, rows)
        ends = (tokens == batches.END_OF_DOCUMENT).long() * run.model.packed
        documents = ends.cumsum(1) - ends
        table = weights["embedding.word_embeddings.weight"]
        head = partial(
            F.linear, weight=weights.get("output_layer.weight", table), bias=weights.get("output_layer.bias")
        )
        final_norm = partial(self.norm, weights, "decoder.final_layernorm.")
        hidden = table[tokens.T]
        for index in layers:
            hidden = self.layer(self.decoder_layer(index), documents, hidden)
        by_token = F.cross_entropy(head(final_norm(hidden)).permute(1, 2, 0), labels, reduction="none")
        loss = (by_token * counted).sum() / counted.sum()
        if not self.config.mtp_num_layers:
            return loss
        is_megatrons = run.options.get("mtp_variant", "mindspeed_llm_spec" in run.options or "megatron") == "megatron"
        depths = [self.depth(k, documents, is_megatrons) for k in range(1, self.config.mtp_num_layers + 1)]
        parts = (hidden, final_norm, depths, table.__getitem__, head, tokens, labels, counted)
        return loss + mtp.mtp_loss(*parts, scale=self.config.mtp_loss_scaling_factor, passes_normed=is_megatrons)

    def decoder_layer(self, index):
        """A checkpoint stacks the layers, unless it numbers them."""
        return self.under(f"decoder.layers.{index}.") or {k: w[index] for k, w in self.under("decoder.layers.").items()}

    def under(self, prefix):
        return {key.removeprefix(prefix): w for key, w in self.weights.items() if key.startswith(prefix)}

    def depth(self, k, documents, is_megatrons):
        own = self.under(f"mtp.layers.{k - 1}.")
        if not is_megatrons:
            documents = torch.cat([documents[:, k:], documents[:, -1:].expand(-1, k)], 1)
        return mtp.Depth(
            partial(self.norm, own, "enorm."),
            partial(self.norm, own, "hnorm."),
            partial(self.linear, own, "eh_proj."),
            partial(self.layer, self.under(f"mtp.layers.{k - 1}.transformer_layer."), documents),
            partial(self.norm, own, "final_layernorm."),
        )

    def norm(self, own, name, x):
        weight = own.get(f"{name}weight")
        return x if weight is None else F.rms_norm(x, weight.shape, weight, self.config.layernorm_epsilon)

    def linear(self, own, name, x):
        """After its norm, if it has one."""
        return F.linear(self.norm(own, f"{name}layer_norm_", x), own[f"{name}weight"], own.get(f"{name}bias"))

    def rotate(self, x):
        angles = torch.outer(torch.arange(len(x)).double(), self.positions.frequencies)[:, None, None].to(x.dtype)
        cos, sin = self.positions.magnitude * angles.cos(), self.positions.magnitude * angles.sin()
        half = angles.shape[-1]
        turned, rest = x[..., : 2 * half], x[..., 2 * half :]
        pairs_neighbours = self.config.multi_latent_attention or "use_glm_rope" in self.run.options
        first, second = turned.unflatten(-1, (-1, 2)).unbind(-1) if pairs_neighbours else turned.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    def layer(self, own, documents, x):
        query, key, value = self.project(own, self.norm(own, "input_layernorm.", x))
        seen = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
        scores = torch.einsum("sbnd,kbnd->bnsk", query, key) * self.positions.softmax_scale
        context = torch.einsum("bnsk,kbnd->sbnd", scores.masked_fill(~seen, -torch.inf).softmax(-1), value)
        x = x + self.linear(own, "self_attention.linear_proj.", context.flatten(2))
        gate, up = self.linear(own, "mlp.linear_fc1.", x).chunk(2, -1)
        return x + self.linear(own, "mlp.linear_fc2.", (F.gelu if "geglu" in self.run.options else F.silu)(gate) * up)

    def project(self, own, x):
        def through(*names):
            def apply(x):
                for name in names:
                    x = self.linear(own, f"self_attention.linear_{name}.", x)
                return x

            return apply

        config, heads = self.config, self.config.num_attention_heads
        if not config.multi_latent_attention:
            query, key, value = through("qkv")(x).unflatten(-1, (heads, -1)).chunk(3, -1)
            return self.rotate(query), self.rotate(key), value
        to_query = through("q_down_proj", "q_up_proj") if config.q_lora_rank else through("q_proj")
        maps = (to_query, through("kv_down_proj"), through("kv_up_proj"), self.rotate)
        return latent_attention.project(x, *maps, heads=heads, rotary_width=config.qk_pos_emb_head_dim)


def assert_as_accurate(what, actual, usual, exact, dtype):
    """The training rule, by key: `usual` is what other code computes in `dtype`."""
    for key in exact:
        allowed = allowed_training_error(usual[key].double(), exact[key], dtype)
        assert_share(f"{what} {key}: RMS error", rms(actual[key] - exact[key]), allowed, rule="training gradient")


def follows_the_formula(subject, *runs):
    """For `ranks.run`. In each run, all ranks must get the same data."""
    for run in runs:
        job = Job(subject, run)
        rotary.check(job)
        job.forward_backward(0)
        whole, rows, gradients = job.weights(), job.tokens(0).cpu(), job.parameter_map.by_key(job.gradients())
        by_dtype = []
        for dtype in (run.model.dtype, torch.float64):
            leaf = whole.to(dtype, copy=True).requires_grad_()
            plain = Plain(job, job.parameter_map.by_key(leaf))
            torch.stack([plain.loss(microbatch) for microbatch in rows]).mean().backward()
            by_dtype.append(job.parameter_map.by_key(leaf.grad))
        assert_as_accurate(f"in {run}, the gradient of", gradients, *by_dtype, run.model.dtype)
