"""The names that the README and docs of f0c7486 show to users. To drop one is a break, with a step in CHANGELOG.md."""

# Each has the arguments that a caller may pass, with their defaults.
IN_BOTH_PACKAGES = {
    "compress": "tensor",
    "decompress": "compressed",
    "compress_activations": "",
    "Compressed.to_bytes": "self",
    "Compressed.from_bytes": "data",
    "split_master": "master",
    "merge_master": "weight, residual",
    "MasterAdamW": "params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2, *, compress_state=False",
    "MasterAdamW.step": "self, closure=None",
    "MasterAdamW.master": "self, param",
    "MasterAdamW.reload_weights": "self",
    "MasterAdamW.state_dict": "self",
    "MasterAdamW.load_state_dict": "self, state_dict",
    "grouped_mlp": "tokens, w1, w2, tokens_per_expert, probs=None, *, activation='swiglu', recompute=False",
    "norm_linear": "x, norm_weight, norm_bias, weight, bias=None, *, norm='rms', eps=1e-5, zero_centered_gamma=False, "
    "group=None, sequence_parallel=False, recompute=False",
    "sync_params": "dense, expert, *, dense_group, expert_group, which=None",
    "CheckpointWithoutOutput": "",
    "CheckpointWithoutOutput.checkpoint": "self, function, *args",
    "CheckpointWithoutOutput.discard_output_and_register_recompute": "self, hook_tensor",
    "CheckpointWithoutOutput.discard_output": "self",
    "CheckpointWithoutOutput.recompute": "self",
}
_LAYER = "mindspeed_npu.megatron.layernorm_linear.LayerNormColumnParallelLinear"
# None: the docs give the name alone.
PYTHON = {
    **{f"mindspeed_{side}.{name}": call for side in ("npu", "ref") for name, call in IN_BOTH_PACKAGES.items()},
    "mindspeed_npu.enable": "*, device='auto', **options",
    "mindspeed_npu.disable": "",
    "mindspeed_npu.add_arguments": "parser",
    "mindspeed_npu.observe": "observer",
    "mindspeed_npu.recompute.rewinding": "get_state, set_state",
    "mindspeed_npu.matmuls.replayable": "function",
    "mindspeed_npu.backends.kernel_usage": "",
    "mindspeed_npu.backends.compiling.compiled": "function",
    "mindspeed_npu.backends.compiling.target_has": "feature",
    "mindspeed_npu.backends.tracing.compiled_inline": "function",
    "mindspeed_npu.backends.vectors": None,
    "mindspeed_npu.backends.cpu_floats.read": None,
    "mindspeed_npu.backends.cpu_floats.write": None,
    "mindspeed_npu.backends.threads.in_parts": "work, count, item_bytes, multiple=1",
    "mindspeed_npu.megatron.compression.activation_stats": "model",
    "mindspeed_npu.megatron.versions.TESTED": None,
    _LAYER: "input_size, output_size, *, config, init_method, gather_output=False, bias=True, skip_bias_add=False, "
    "is_expert=False, skip_weight_param_allocation=False, tp_group=None",
    f"{_LAYER}.enable_recompute_norm": "self",
    f"{_LAYER}.disable_recompute_norm": "self",
    "mindspeed_ref.fp8": None,
    "mindspeed_ref.experts.checks.check_arguments": "tokens, w1, w2, tokens_per_expert, probs, activation",
    "mindspeed_ref.layernorm_linear.checks.check_arguments": "x, norm_weight, norm_bias, weight, bias, norm, eps, "
    "group, sequence_parallel",
    "conformance.watch": "every=100, *, folder='watch-cases', record=False, keep=2",
    "conformance.emulator.environment": "chip",
    "conformance.emulator.measure": "",
    "conformance.emulator.register_model": "name, fn",
    "conformance.emulator.MissingModelError": None,
    "conformance.emulator.RaceError": None,
    "conformance.emulator.RefusedError": None,
    "conformance.contract.contract": "feature, *names, cases=None, always=(), examples=30, ranks=None, ours=False, "
    "portable=False",
    "conformance.strategies.sizes": "largest, smallest=0",
    "conformance.strategies.fills": "*, specials=(), scales=(1.0,)",
    "conformance.strategies.float_dtypes": "",
    "conformance.strategies.seeds": "",
    "conformance.strategies.lay_out": "values, layout",
    "conformance.strategies.Fill.make": "self, shape, dtype",
    "conformance.strategies.FINITE_SPECIALS": None,
    "conformance.differentiate.differentiate": "operator, inputs, upstream, device='cpu'",
    "conformance.differentiate.differentiate_exactly": "operator, inputs, upstream",
    "conformance.differentiate.unchanged": "tensors",
    "conformance.differentiate.poisoned_memory": "",
    "conformance.compare.assert_identical": "name, actual, expected",
    "conformance.compare.assert_within": "name, actual, oracle, bound, dtype",
    "conformance.compare.assert_statistics": "name, actual, oracle, reference",
    "conformance.compare.assert_share": "what, error, bound",
    "conformance.compare.assert_same_error": "subject, argument, call",
    "conformance.compare.assert_saving": "subject, feature, what, *, baseline, measured, at_most=None",
    "conformance.bounds.Bounded.rounded": "self, dtype",
    "conformance.tolerances": None,
    "conformance.meters.NewStorages": "",
    "conformance.meters.storage_bytes": "tensors",
    "conformance.meters.Collectives": "",
    "conformance.search.search_machine": "subject, make, *, examples, steps",
    "conformance.ranks.at_world_end": "forget",
    "conformance.ranks.subgroup": "size, stride=1",
    "conformance.training.versions": None,
    "conformance.faults.rewrites.fewer_roundings.grouped_mlp": None,
    "conformance.faults.rewrites.more_roundings.norm_linear": None,
    "conformance.faults.rewrites.other_order.MasterAdamW": None,
}

# Flags of the adaptor, each line a legal set. With underscores, they are the options of `enable()`.
FLAGS = (
    "--compress-activation=1-3,5 --compress-optimizer",
    "--compress-activation=0",
    "--reuse-fp32-param",
    "--fused-adamw --disable-gloo-group --hccl-slice-size=1000 --import-mindspeed-checkpoint",
    "--moe-grouped-gemm --gemm-gradient-accumulation-fusion --moe-tp-extend-ep --moe-alltoall-overlap-comm",
    "--moe-grouped-gemm --moe-allgather-overlap-comm",
    "--moe-grouped-gemm --moe-bmm-mc2",
    "--moe-permutation-async-comm --prof-file=FILE",
    "--fused-norm-linear --use-fused-rmsnorm --use-ascend-mc2",
    "--use-flash-attn --use-fused-swiglu --use-fused-rotary-pos-emb --npu-deterministic",
    "--recompute-activation-function --recompute-activation-function-num-layers=2",
    "--recompute-norm --recompute-norm-num-layers=2 --enable-recompute-layers-per-pp-rank",
    "--fp8-format=e4m3 --fp8-recipe=delayed --fp8-margin=1 --fp8-interval=2 --fp8-amax-history-len=4",
    "--fp8-format=e4m3 --fp8-amax-compute-algo=max --no-use-gmm-fp8",
    "--fp8-format=e4m3 --fp8-amax-compute-algo=most_recent",
    "--fp8-format=hif8 --fp8-recipe=tensorwise",
    *(f"--fp8-format=hybrid --fp8-recipe={recipe}" for recipe in ("blockwise", "mxfp8", "mxfp8-32x32")),
    "--split-param-sync",
)

_FEATURES = "--only compression --only master-weights --only experts --only norm-linear --only param-sync"
_PLACES = ("--device auto", "--device cpu", "--device cuda --require-hardware")
_CHIPS = ("--chip a2", "--chip a3", "--chip 950")
# What follows each program on a command line.
COMMANDS = {
    "conformance": (
        f"--quick --impl own_kernel {_FEATURES} --max-ranks 1 --seed 1 --timeout 60 --json a --junit b --html c",
        "--deep --contract experts/test_arithmetic.py --case=TOKEN",
        *(f"{command} {place}" for command in ("", "job", "replay FILE") for place in _PLACES),
        *(f"{command} --device npu {chip}" for command in ("", "job", "replay FILE") for chip in _CHIPS),
        "job --world-size 256 --max-ranks 2 --seed 1 --json a --html b -- @pretrain.sh --reuse-fp32-param",
        "replay FILE --impl own_kernel --timeout 60",
        f"faults --list {_FEATURES} --device cpu --sample 15 --seed 1 --no-hints --shrink 1 --timeout 30",
        "faults --fault negative-zero-loses-its-sign --device npu --json a --html b",
        *(f"emulate {chip} -- python train.py" for chip in ("", *_CHIPS)),
    ),
    "benchmarks": (
        "--only codec adamw experts norm-linear param-sync step shares watch growth",
        "--device npu --threads 2 --rounds 5 --size tiny --out FOLDER",
        "--device cuda --page docs/benchmarks.md",
    ),
    "examples.pretrain": ("--data FILE --steps 3",),
    "examples.finetune": (
        "--model my-folder --data my-text.txt --steps 200 --save tuned",
        "--device cpu --batch-size 2 --sequence-length 512 --lr 1e-4",
    ),
}
EXAMPLES = ("own_kernel.py", "pretrain_gpt.py", "pretrain_gpt.sh")
MAKE_TARGETS = ("verify", "test", "npu", "lint")
TOX_ENVIRONMENTS = (
    *("npu", "deep", "release", "seeds", "mutation", "triton", "triton-ascend"),
    *("megatron-0.12.1", "megatron-0.16.1", "megatron-0.19.2"),
)
EXTRAS = ("megatron", "triton", "triton-ascend", "benchmarks")
