"""Every weight format. Those that share a name with a GGUF type hold exactly its values."""

from dataclasses import replace

import numpy as np

from spmd.kernels.formats import (
    BF16,
    E4M3,
    E8M0,
    F16,
    F32,
    INT8,
    SUPER_TILES,
    UINT4,
    FloatFormat,
    IntegerFormat,
    WeightFormat,
)
from spmd.kernels.grid_formats import GRID_FORMATS

IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
Q4_VALUES = (-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 12, 16, 21, 28)
FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # E2M1, doubled

_FORMATS: list[WeightFormat] = [
    FloatFormat("f32", F32, np.dtype("<f4")),
    FloatFormat("f16", F16, np.dtype("<f2")),
    FloatFormat("bf16", BF16, np.dtype("<u2")),
    IntegerFormat("q4_0", (4,)),
    IntegerFormat("q5_0", (4, 1)),
    IntegerFormat("q8_0", (8,)),
    IntegerFormat("q4_1", (4,), has_minimum=True),
    IntegerFormat("q5_1", (4, 1), has_minimum=True),
    IntegerFormat("q2_k", (2,), has_minimum=True, factor_type=UINT4, scales=2),
    IntegerFormat("q3_k", (2, 1), factor_type=INT8, scales=2),
    IntegerFormat("q4_k", (4,), has_minimum=True, factor_type=INT8),
    IntegerFormat("q5_k", (4, 1), has_minimum=True, factor_type=INT8),
    IntegerFormat("q6_k", (4, 2), factor_type=INT8, scales=2),
    IntegerFormat("q4_s", (4,), factor_type=INT8),
    IntegerFormat("q5_s", (4, 1), factor_type=INT8),
    IntegerFormat("q6_s", (4, 2), factor_type=INT8),
    # Lloyd-Max values for blocks of bell-shaped weights under a signed scale. They fit in 6 bits.
    IntegerFormat("q2_t", (2,), factor_type=INT8, table=(-32, -11, 5, 23)),
    IntegerFormat("q3_t", (2, 1), factor_type=INT8, table=(-32, -20, -12, -5, 1, 7, 15, 25)),
    IntegerFormat("q4_t", (4,), factor_type=INT8, table=Q4_VALUES),
    IntegerFormat("iq4_nl", (4,), table=IQ4_VALUES),
    IntegerFormat("iq4_xs", (4,), factor_type=INT8, table=IQ4_VALUES),
    IntegerFormat("mxfp4", (4,), factor_type=E8M0, table=FP4_VALUES),
    IntegerFormat("nvfp4", (4,), factor_type=E4M3, scales=2, table=FP4_VALUES),
    *GRID_FORMATS,
]
# By the format that each derives from: the same with a super-scale for each 128 columns. It can
# hold the same values when heads of that width change places.
HALVED_SUPERS = {
    each.name: replace(each, name=f"{each.name}_128", super_tiles=SUPER_TILES // 2)
    for each in _FORMATS
    if isinstance(each, IntegerFormat) and each.has_supers
}
FORMATS = {each.name: each for each in (*_FORMATS, *HALVED_SUPERS.values())}
# For a checkpoint's groups of integers, whose scales are often in bf16.
FORMATS["q4_k_32"] = replace(HALVED_SUPERS["q4_k"], name="q4_k_32", super_tiles=1)
BF16_SCALES = {
    each.name: replace(each, name=f"{each.name}_bf16", half_type=BF16)
    for each in map(FORMATS.get, ("q4_0", "q8_0", "q4_s_128", "q4_k_128", "q4_k_32"))
    if isinstance(each, IntegerFormat)
}
FORMATS |= {each.name: each for each in BF16_SCALES.values()}
