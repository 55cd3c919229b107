"""One model in one format, on spmd and on llama.cpp."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from commands import output

from spmd.launch import mpirun

PEERS = Path(os.environ.get("PEERS", "~/.cache/spmd-peers")).expanduser()
AVX2_KERNELS = PEERS / "avx2" / "bin"
CORES = len(os.sched_getaffinity(0))
PROMPT, DECODE = "Why is the sky blue?", 32
SCRIPT = """import sys, time, spmd
llm = spmd.LLM(sys.argv[1], draft="none", device="cpu")
options = dict(max_tokens=int(sys.argv[2]), ignore_eos=True, raw=True, temperature=0)
llm.generate("a", **options)
started = time.perf_counter()
llm.generate("b", **options)
print(time.perf_counter() - started)"""

Rates = tuple[float, float]  # prefill and decode, in tokens per second


@dataclass(frozen=True)
class Contest:
    gguf: Path
    model: Path
    is_held_to_avx2: bool = False

    def peer(self, prefill: int, depth: int = 0, sequences: int = 1) -> Rates:
        if sequences > 1:
            sizes = "-npp", depth, "-ntg", DECODE, "-npl", sequences, "--output-format", "jsonl"
            line = self._llama("llama-batched-bench", *sizes).split("\n{")[-1]
            return 0, json.loads("{" + line.lstrip().removeprefix("{"))["speed_tg"]
        sizes = "-p", prefill, "-n", DECODE, "-d", depth, "-r", _repeats(prefill), "-o", "json"
        sizes += ("--no-warmup",) * (prefill > 512)  # it would be a second pass of minutes
        first, second = json.loads(self._llama("llama-bench", *sizes))
        return first["avg_ts"], second["avg_ts"]

    def ours(self, prefill: int, depth: int = 0, sequences: int = 1, ranks: int = 1) -> Rates:
        command = mpirun.local_command(ranks, "-m", "spmd.bench", "model", "--json")
        flags = "--model", self.model, "--plan", "tensor", "--device", "cpu"
        flags += ("--kernels", "avx2") * self.is_held_to_avx2
        sizes = "--prefill", prefill, "--decode", DECODE, "--depth", depth, "--sequences", sequences
        speed = json.loads(output(*command, *flags, *sizes, "--repeats", _repeats(prefill)))
        return speed["prefill_tok_s"], speed["decode_tok_s"]

    def decode_by_command(self) -> float:
        flags = "--max-tokens", 4 * DECODE, "--ignore-eos", "--draft", "none", "--json"
        return json.loads(output(*self._infer, *flags))["decode_tok_s"]

    def decode_by_python(self) -> float:
        return 4 * DECODE / float(output(sys.executable, "-c", SCRIPT, self.model, 4 * DECODE))

    def start(self, **environment: str) -> tuple[float, float]:
        """Seconds until the first token is printed, and the peak of memory in bytes."""
        started, pipes = (
            time.perf_counter(),
            {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL},
        )
        command = [*self._infer, "--max-tokens", str(DECODE), "--temperature", "0"]
        with subprocess.Popen(command, env=os.environ | environment, **pipes) as process:
            process.stdout.read(1)
            seconds = time.perf_counter() - started
            return seconds, os.wait4(process.pid, 0)[2].ru_maxrss * 1024

    def peer_memory(self) -> float:
        command = PEERS / "bin" / "llama-bench", "-m", self.gguf, "-p", "32", "-n", "1", "-r", "1"
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            return os.wait4(process.pid, 0)[2].ru_maxrss * 1024

    def _llama(self, program: str, *flags: object) -> str:
        held = ("env", f"LD_LIBRARY_PATH={AVX2_KERNELS}") * self.is_held_to_avx2
        return output(*held, PEERS / "bin" / program, "-m", self.gguf, "-t", CORES, *flags)

    @property
    def _infer(self) -> list[str]:
        flags = "--model", str(self.model), "--device", "cpu", "--prompt", PROMPT
        return [sys.executable, "-m", "spmd.infer", *flags]


def _repeats(prefill: int) -> int:
    return 3 if prefill < 512 else 1
