"""The instruction sets that kernels are compiled for, and which of them this processor runs."""

import platform
from functools import cache
from typing import Any, Literal, NamedTuple

import llvmlite.binding as llvm


class InstructionSet(NamedTuple):
    name: str
    cpu: str  # LLVM's name of the baseline processor
    features: tuple[str, ...]  # what the processor must report
    vectors: int  # how many 16-lane vectors the registers hold
    dot: Literal["vpdpbusd", "vpmaddubsw", "plain"]
    has_fma_and_f16: bool = True

    @property
    def llvm_features(self) -> str:
        return ",".join(f"+{feature}" for feature in self.features)

    def target_machine(self) -> Any:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        return llvm.Target.from_default_triple().create_target_machine(
            self.cpu, self.llvm_features, opt=3, reloc="pic", codemodel="small"
        )


_X86 = platform.machine() == "x86_64"
_HASWELL = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_HASWELL, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

AVX512_VNNI = InstructionSet("avx512-vnni", "x86-64-v4", _AVX512, 32, "vpdpbusd")
AVX2 = InstructionSet("avx2", "x86-64-v3", _HASWELL, 8, "vpmaddubsw")
PORTABLE = (
    InstructionSet("portable", "x86-64-v2", (), 4, "plain", has_fma_and_f16=False)
    if _X86
    else InstructionSet("portable", "generic", (), 8, "plain")
)


@cache
def available() -> tuple[InstructionSet, ...]:
    """What this processor can run, fastest first."""
    host = llvm.get_host_cpu_features() if _X86 else {}
    return tuple(isa for isa in (AVX512_VNNI, AVX2, PORTABLE) if all(map(host.get, isa.features)))
