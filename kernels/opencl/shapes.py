"""The launch parameters that are tuned for a device. They change speed, and never a result."""

from typing import NamedTuple

GEMV_ROWS = 4  # rows that one work-group of `gemv_rows` multiplies
ATTENTION_PARTS = 16  # partitions of the context, each with a softmax of its own
KEY_PARTS = 4  # partitions of a key of the delta rule, each with sums of its own
# Ways to multiply bytes, and the extension that each one needs.
DOTS = {
    "float": None,
    "plain": None,
    "khronos": "cl_khr_integer_dot_product",
    "arm": "cl_arm_integer_dot_product_int8",
    "amd": "cl_amd_device_attribute_query",
    "nvidia": "cl_nv_device_attribute_query",
    "mma": "cl_nv_device_attribute_query",
}


class Shapes(NamedTuple):
    dot: str = "float"
    gemv_lanes: int = 4  # outputs for each work item of the GEMV kernels
    gemv_group: int = 64  # their work-group size
    gemv_unroll: int = 1  # tiles whose loads they may issue together
    max_gemv_rows: int = 8  # a step with more rows uses the GEMM kernel
    min_gemm_strips: int = 17  # unless it would leave the device idle, as a router's matrix does
    gemm_lanes: int = 4  # outputs for each work item of the GEMM kernel
    gemm_rows: int = 4  # and rows
    gemm_group: int = 64
    group: int = 64  # the largest work-group of the other kernels
    prefetches: bool = False  # with NVIDIA's instruction

    @property
    def is_for_processor(self) -> bool:
        return self.group == 1


# A processor's vectors go across one work item, and a GPU's across many.
ON_PROCESSOR = Shapes(
    gemv_lanes=16,
    gemv_group=1,
    max_gemv_rows=4,
    min_gemm_strips=0,
    gemm_lanes=16,
    gemm_group=16,
    group=1,
)
ON_GPU = Shapes()
