#!/bin/bash
# A latent-attention MoE model on 64 hosts, in the flags of MindSpeed-LLM, with the placeholders of a published script.
MASTER_ADDR=localhost
WEIGHTS="your weights"
TOKENIZER="your tokenizer"

ATTENTION="--multi-latent-attention --q-lora-rank 1024 --kv-lora-rank 512 --qk-head-dim 128 --qk-pos-emb-head-dim 64
    --v-head-dim 128 --qk-layernorm --reset-attention-mask --position-embedding-type rope --rope-scaling-type yarn
    --rope-scaling-factor 32 --rope-scaling-mscale-all-dim 1.0 --rope-scaling-original-max-position-embeddings 4096"
EXPERTS="--num-experts 128 --moe-router-topk 8 --moe-intermediate-size 1024 --n-shared-experts 2
    --first-k-dense-replace 2 --n-group 8 --topk-group 4 --routed-scaling-factor 2.5 --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias --moe-router-load-balancing-type none --seq-aux --moe-aux-loss-coeff 0.001
    --moe-token-dispatcher-type alltoall_seq"
FEATURES="--use-flash-attn --use-fused-rotary-pos-emb --use-fused-swiglu --use-fused-rmsnorm --moe-grouped-gemm
    --reuse-fp32-param --swap-optimizer --use-ascend-coc --schedules-method dualpipev --mtp-mem-efficient-logits"

torchrun --nnodes 64 --nproc_per_node 8 --master_addr $MASTER_ADDR pretrain_gpt.py \
    --spec mindspeed_llm.tasks.models.spec.deepseek_spec layer_spec $ATTENTION $EXPERTS $FEATURES \
    --num-layers 48 --noop-layers 46,47 --mtp-num-layers 1 --hidden-size 4096 --ffn-hidden-size 12288 \
    --num-attention-heads 64 --seq-length 8192 --max-position-embeddings 131072 --padded-vocab-size 65536 \
    --normalization RMSNorm --swiglu --disable-bias-linear --untie-embeddings-and-output-weights --bf16 \
    --attention-dropout 0 --hidden-dropout 0 --recompute-granularity full --recompute-method uniform \
    --recompute-num-layers 1 --tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 8 \
    --expert-model-parallel-size 16 --expert-tensor-parallel-size 1 --use-distributed-optimizer \
    --tokenizer-type PretrainedFromHF --tokenizer-name-or-path $TOKENIZER --data-path $CORPUS \
    --load $WEIGHTS --enable-hf2mg-convert --model-type-hf deepseek3 --ckpt-format torch --lr 1e-5 --train-iters 100
