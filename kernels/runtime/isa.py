"""The instruction sets that kernels are compiled for, and which of them this processor runs."""

import ctypes
import platform
from functools import cache
from typing import Any, Literal, NamedTuple

import llvmlite.binding as llvm

MACHINE = platform.machine()
# Where Linux reports a feature of Arm's: which word of `getauxval`, and which bit.
ARM_FEATURES = {"lse": (16, 8), "dotprod": (16, 20), "i8mm": (26, 13)}


class Prefetch(NamedTuple):
    """How a decode step reads its weights from memory. It changes no bits."""

    streams: int  # strips that one row reads side by side
    far: int  # bytes between the prefetch of a strip and its use
    near: int  # if not 0, `far` prefetches only into L2, and so many bytes ahead on into L1


USUAL_PREFETCH = Prefetch(streams=4, far=1152, near=256)  # as measured best on Zen 4
PREFETCHES = {"znver5": Prefetch(streams=2, far=2304, near=0)}  # by LLVM's name of a processor


class InstructionSet(NamedTuple):
    name: str
    machine: str
    cpu: str  # LLVM's name of the baseline processor
    features: tuple[str, ...]  # what the processor must report
    vectors: int  # how many 16-lane vectors the registers hold
    dot: Literal["vpdpbusd", "vpmaddubsw", "sdot", "smlal", "plain"]
    has_fma_and_f16: bool = True
    prefetch: Prefetch = USUAL_PREFETCH

    @property
    def llvm_features(self) -> str:
        return ",".join(f"+{feature}" for feature in self.features)

    def target_machine(self) -> Any:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        if self.machine != MACHINE:  # the other targets would take memory in every rank
            llvm.initialize_all_targets()
            llvm.initialize_all_asmprinters()
        llvm.initialize_native_asmparser()
        triple = f"{self.machine}-unknown-linux-gnu"
        return llvm.Target.from_triple(triple).create_target_machine(
            self.cpu, self.llvm_features, opt=3, reloc="pic", codemodel="small"
        )


_HASWELL = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_HASWELL, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
_ARMV8_2 = ("dotprod", "lse")  # LSE has atomics of one instruction, which hold up under contention

AVX512_VNNI = InstructionSet("avx512-vnni", "x86_64", "x86-64-v4", _AVX512, 32, "vpdpbusd")
AVX_VNNI = InstructionSet("avx-vnni", "x86_64", "x86-64-v3", (*_HASWELL, "avxvnni"), 8, "vpdpbusd")
AVX2 = InstructionSet("avx2", "x86_64", "x86-64-v3", _HASWELL, 8, "vpmaddubsw")
NEON_I8MM = InstructionSet("neon-i8mm", "aarch64", "generic", (*_ARMV8_2, "i8mm"), 8, "sdot")
NEON_DOT = InstructionSet("neon-dot", "aarch64", "generic", _ARMV8_2, 8, "sdot")
NEON = InstructionSet("neon", "aarch64", "generic", (), 8, "smlal")
PORTABLE = (
    InstructionSet("portable", MACHINE, "x86-64-v2", (), 4, "plain", has_fma_and_f16=False)
    if MACHINE == "x86_64"
    else InstructionSet("portable", MACHINE, "generic", (), 8, "plain")
)
ALL = AVX512_VNNI, AVX_VNNI, AVX2, NEON_I8MM, NEON_DOT, NEON, PORTABLE


@cache
def available() -> tuple[InstructionSet, ...]:
    """What this processor can run, fastest first."""
    if MACHINE == "aarch64":
        word = ctypes.CDLL(None).getauxval
        host = {name: word(key) >> bit & 1 for name, (key, bit) in ARM_FEATURES.items()}
    else:
        host = llvm.get_host_cpu_features() if MACHINE == "x86_64" else {}
    usable = (isa for isa in ALL if isa.machine == MACHINE and all(map(host.get, isa.features)))
    prefetch = PREFETCHES.get(llvm.get_host_cpu_name(), USUAL_PREFETCH)
    return tuple(isa._replace(prefetch=prefetch) for isa in usable)
