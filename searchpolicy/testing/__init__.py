"""Help for tests: Ansor's test workloads, and a comparison with the naive build."""

from .ansor_workloads import (
    conv2d_nchw_bn_relu_auto_scheduler_test,
    conv2d_winograd_nhwc_auto_scheduler_test,
    double_matmul_auto_scheduler_test,
    get_tiled_matmul,
    invalid_compute_definition,
    matmul_auto_scheduler_test,
    matmul_auto_scheduler_test_rename_0,
    max_pool2d_auto_scheduler_test,
    min_nm_auto_scheduler_test,
    parallel_matmul_auto_scheduler_test,
    softmax_abcd_auto_scheduler_test,
    softmax_nm_auto_scheduler_test,
    zero_rank_compute_auto_scheduler_test,
    zero_rank_reduce_auto_scheduler_test,
)
from .checks import assert_matches_naive

__all__ = [
    "assert_matches_naive", "conv2d_nchw_bn_relu_auto_scheduler_test",
    "conv2d_winograd_nhwc_auto_scheduler_test", "double_matmul_auto_scheduler_test",
    "get_tiled_matmul", "invalid_compute_definition", "matmul_auto_scheduler_test",
    "matmul_auto_scheduler_test_rename_0", "max_pool2d_auto_scheduler_test",
    "min_nm_auto_scheduler_test", "parallel_matmul_auto_scheduler_test",
    "softmax_abcd_auto_scheduler_test", "softmax_nm_auto_scheduler_test",
    "zero_rank_compute_auto_scheduler_test", "zero_rank_reduce_auto_scheduler_test",
]  # fmt: skip
