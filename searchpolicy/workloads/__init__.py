"""Built-in operators. Each function returns its input tensors, then its output."""

from .catalogue import BUILT_IN, DEFAULT_SHAPES, LARGEST_SIZE, Tensors, Workload
from .classic import (
    attention,
    batch_matmul,
    causal_attention,
    conv2d,
    conv2d_bias_relu,
    dense,
    dense_gelu,
    depthwise_conv2d,
    gram,
    layer_norm,
    matmul,
    matvec,
    pooling,
    row_reduce,
    softmax,
    zero_rank_compute,
    zero_rank_reduce,
)
from .decoder import decode_attention, dense_int4, dense_int8, rms_norm, rope

__all__ = [
    "BUILT_IN", "DEFAULT_SHAPES", "LARGEST_SIZE", "Tensors", "Workload", "matmul", "matvec",
    "batch_matmul", "dense", "dense_gelu", "conv2d", "conv2d_bias_relu", "depthwise_conv2d",
    "pooling", "softmax", "layer_norm", "attention", "row_reduce", "zero_rank_reduce",
    "zero_rank_compute", "dense_int8", "dense_int4", "rms_norm", "rope", "decode_attention",
    "causal_attention", "gram",
]  # fmt: skip
