"""How work is laid over a device. These change a kernel's speed, and never its result."""

from typing import NamedTuple

FEW_ROWS = 4  # in a bundle of the decode matmul
ATTENTION_PARTS = 16  # into which the context is cut, each with a result of its own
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
    few_lanes: int = 4  # outputs for each work item of the decode matmul
    few_group: int = 64
    few_limit: int = 8  # the most rows that it is used for
    many_lanes: int = 4  # the same for the prefill matmul
    many_rows: int = 4
    many_group: tuple[int, int] = (16, 4)
    group: int = 64  # of the other kernels


# A processor's vectors go across one work item, and a GPU's across many.
ON_PROCESSOR = Shapes("float", 16, 1, 4, 16, 4, (1, 16), 1)
ON_GPU = Shapes()
