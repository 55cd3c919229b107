"""The launch parameters that are tuned for a device. They change speed, and never a result."""

from typing import NamedTuple

GEMV_ROWS = 4  # rows that one work-group of the GEMV kernel multiplies
ATTENTION_PARTS = 16  # partitions of the context, each with a softmax of its own
KEY_PARTS = 4  # partitions of a key of the delta rule, each with sums of its own
# Ways to multiply bytes, and the extension that each one needs.
DOTS = {
    "float": None,
    "plain": None,
    "khronos": "cl_khr_integer_dot_product",
    "arm": "cl_arm_integer_dot_product_int8",
    "nvidia": "cl_nv_device_attribute_query",
    "amd": "cl_amd_device_attribute_query",
}


class Shapes(NamedTuple):
    dot: str = "float"
    gemv_lanes: int = 4  # outputs for each work item of the GEMV kernel
    gemv_group: int = 64  # its work-group size
    max_gemv_rows: int = 8  # a step with more rows uses the GEMM kernel
    gemm_lanes: int = 4  # outputs for each work item of the GEMM kernel
    gemm_rows: int = 4  # and rows
    gemm_group: tuple[int, int] = (16, 4)
    group: int = 64  # the work-group size of the other kernels


# A processor's vectors go across one work item, and a GPU's across many.
ON_PROCESSOR = Shapes(
    gemv_lanes=16, gemv_group=1, max_gemv_rows=4, gemm_lanes=16, gemm_group=(1, 16), group=1
)
ON_GPU = Shapes()
