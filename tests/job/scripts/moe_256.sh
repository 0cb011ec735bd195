#!/usr/bin/env bash
# A 32-layer MoE model on 16 hosts of 16 cards. 专家并行
set -euo pipefail
source /opt/toolkit/set_env.sh
export HCCL_CONNECT_TIMEOUT=1200

CARDS=16
HOSTS=${HOSTS_OF_JOB:-16}
RUN_DIR="/scratch/runs/moe $(date +%F)"
CORPUS=$1

TP=2
PP=4
EP=8
LAYERS=32
HEADS=32
HIDDEN=$((HEADS * 128))
SEQ=4096
DP=$(( CARDS * HOSTS / ($TP * ${PP}) ))

LAUNCH="--nproc_per_node $CARDS --nnodes=$HOSTS --node_rank $(hostname | tr -dc 0-9) --master_port 29400"

SHAPE="
    --num-layers ${LAYERS} \
    --hidden-size ${HIDDEN} \
    --ffn-hidden-size $((HIDDEN * 7 / 2)) \
    --num-attention-heads $HEADS \
    --group-query-attention --num-query-groups 8 \
    --seq-length $SEQ --max-position-embeddings $SEQ \
    --vocab-size 65536 \
    --normalization RMSNorm --norm-epsilon 1e-6 \
    --position-embedding-type rope --rotary-base 500000 \
    --swiglu --disable-bias-linear --untie-embeddings-and-output-weights \
    --attention-dropout 0.0 --hidden-dropout 0.0 \
"

EXPERTS=(
    --num-experts 64
    --moe-router-topk 4      # was 2
    --moe-ffn-hidden-size 1024
    --moe-layer-freq "[0]*2+[1]*30"
    --moe-aux-loss-coeff 1e-2
    # --moe-expert-capacity-factor 1.25
    --moe-token-dispatcher-type alltoall_seq
)

SPEED="--moe-grouped-gemm --reuse-fp32-param --fused-norm-linear"
if [ "$LAYERS" -gt 24 ]; then
    SPEED="$SPEED --compress-activation 1-8,20 --compress-optimizer"
fi

mkdir -p "$RUN_DIR"
echo "starting with --tensor-model-parallel-size $TP"
torchrun $LAUNCH pretrain_gpt.py \
    --tensor-model-parallel-size $TP --sequence-parallel \
    --pipeline-model-parallel-size=$PP \
    --expert-model-parallel-size "$EP" \
    --use-distributed-optimizer --bf16 \
    --micro-batch-size 1 --global-batch-size $((DP * 16)) \
    $SHAPE "${EXPERTS[@]}" $SPEED \
    --lr 3e-4 --min-lr 3e-5 --lr-decay-style cosine --lr-warmup-iters 200 --train-iters 50000 \
    --weight-decay 0.1 --adam-beta2 0.95 --clip-grad 1.0 \
    --data-path $CORPUS --split 98,2,0 --tokenizer-type NullTokenizer \
    --save "$RUN_DIR" --save-interval 500 --log-interval 10 --no-masked-softmax-fusion \
    --tp-comm-overlap --distributed-backend nccl 2>&1 | tee "$RUN_DIR/log.txt"
