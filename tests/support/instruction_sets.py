from spmd.kernels.runtime import isa

INSTRUCTION_SETS = list(isa.available())
if isa.AVX2 in INSTRUCTION_SETS and isa.AVX512_VNNI not in INSTRUCTION_SETS:
    # AVX-512's register blocks and 32-bit sums, in instructions that this processor has.
    INSTRUCTION_SETS.append(isa.AVX2._replace(name="wide-blocks", vectors=32, dot="plain"))
FUSING = [each for each in INSTRUCTION_SETS if each.has_fma_and_f16] or INSTRUCTION_SETS
