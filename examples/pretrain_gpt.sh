#!/usr/bin/env bash
# Trains a small MoE GPT on made-up tokens with Megatron's own loop, and resumes if the folder holds a checkpoint.
# Usage: pretrain_gpt.sh FOLDER [FLAGS...]    Later flags win.
set -euo pipefail
FOLDER=${1:?give a folder for the checkpoints}
shift

MODEL="
    --num-layers 2 --hidden-size 64 --ffn-hidden-size 128 --num-attention-heads 4
    --group-query-attention --num-query-groups 2 --seq-length 64 --max-position-embeddings 64
    --position-embedding-type rope --normalization RMSNorm --swiglu --disable-bias-linear --bf16
    --num-experts 4 --moe-layer-freq 2 --moe-router-topk 2 --moe-aux-loss-coeff 0.01
"
LAYOUT="
    --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall_seq
    --use-distributed-optimizer --distributed-backend nccl
"
FEATURES="
    --compress-activation 1-2 --compress-optimizer --reuse-fp32-param --moe-grouped-gemm --fused-norm-linear
    --use-flash-attn --use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb --npu-deterministic
"
TRAINING="
    --mock-data --tokenizer-type NullTokenizer --vocab-size 255
    --micro-batch-size 2 --global-batch-size 8 --train-iters 20 --lr 3e-3 --lr-decay-style cosine
    --log-interval 1 --eval-interval 10 --eval-iters 2 --save-interval 10
"

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 "$(dirname "$0")/pretrain_gpt.py" \
    $MODEL $LAYOUT $FEATURES $TRAINING --save "$FOLDER" --load "$FOLDER" "$@"
