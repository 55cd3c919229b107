"""Prints the whole table of spmd beside llama.cpp, from one run on this machine's cores.

benchmarks/tools/build-llama-cpp && python benchmarks/table.py [SECTION...]
"""

import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Literal, get_args

import cyclopts
import numpy as np
import random_gguf
import serving
from commands import output
from contest import AVX2_KERNELS, CORES, DECODE, PEERS, Contest, Rates

from spmd.io.model_file import Manifest
from spmd.planner.cost_model import CostModel

Section = Literal[
    "formats",
    "low_bits",
    "avx2",
    "models",
    "recurrent",
    "families",
    "lengths",
    "sequences",
    "interfaces",
    "start",
]
HERE, SMOLLM2 = Path(__file__).parent, "HuggingFaceTB/SmolLM2-{}-Instruct"
BASE, GRANITE = SMOLLM2.format("1.7B"), "ibm-granite/granite-3.1-1b-a400m-instruct"
SHAPE = HERE.parent / "tests" / "shapes" / "qwen3-8b"
FORMATS = "Q4_0", "Q4_K_M", "Q5_0", "Q5_K_M", "Q6_K", "Q8_0", "F16"
LOW_BITS = "Q2_K", "Q3_K_M", "IQ4_XS", "IQ3_XXS", "IQ2_M"
FAMILIES = (  # shapes, with their layers, their type and their vocabulary
    ("gpt-oss-120b", 2, "MXFP4", None),
    ("gpt-oss-120b", 2, "MXFP4", 11264),
    ("gemma-4-26b-a4b", 6, "Q4_0", None),
    ("glm-4.7-flash", 4, "Q4_0", None),
)
TURNS = 3
MIXES = {"Q4_K_M": "q4", "Q5_K_M": "q5", "Q6_K": "q6"}  # ours of about that size


def read_bandwidth() -> float:
    data, seconds = np.ones((CORES, (1 << 27) // CORES), np.int64), []
    with ThreadPoolExecutor(CORES) as pool:
        for _ in range(5):
            started = time.perf_counter()
            list(pool.map(np.max, data))
            seconds.append(time.perf_counter() - started)
    return data.nbytes / np.median(seconds)


@contextmanager
def contest(source: str | Path, format: str, quant: str | None = None) -> Iterator[Contest]:
    """Unless a quant is named, both sides read the same weights."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.h5")
        if source == SHAPE:
            gguf = PEERS / "gguf" / f"{SHAPE.name}.{format}.gguf"
            if not gguf.exists():
                random_gguf.write(SHAPE, gguf)
            output(sys.executable, HERE / "random_model.py", SHAPE, model)
        else:
            gguf = Path(output(HERE / "tools" / "make-gguf", source, format).strip())
            origin = (source, model, "--quant", quant) if quant else (gguf, model)
            output(sys.executable, "-m", "spmd.repack", *origin)
        yield Contest(gguf, model)


@contextmanager
def cut_down(
    name: str, layers: int, format: str = "Q4_K_M", vocabulary: int | None = None
) -> Iterator[Contest]:
    """Some layers of a real shape with random weights, in llama.cpp's types."""
    shape, sizes = SHAPE.with_name(name), {"layers": layers, "vocabulary": vocabulary}
    gguf = PEERS / "gguf" / f"{name}-{layers}-layers-{vocabulary or 'all'}-tokens.{format}.gguf"
    if not gguf.exists():
        gguf.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=gguf.parent) as folder:
            uniform, mixed = Path(folder, "uniform.gguf"), Path(folder, "mixed.gguf")
            random_gguf.write(shape, uniform, **sizes, kind=format.removesuffix("_M"))
            if is_mixed := format.endswith("_M"):
                output(
                    PEERS / "bin" / "llama-quantize", "--allow-requantize", uniform, mixed, format
                )
            (mixed if is_mixed else uniform).rename(gguf)
    with tempfile.TemporaryDirectory() as folder:
        game = Contest(gguf, Path(folder, "model.h5"))
        output(sys.executable, "-m", "spmd.repack", game.gguf, game.model)
        yield game


def show(label: str, peer: Rates, ours: Rates, share: str = "") -> None:
    cells = [
        f"{b:.1f} / {a:.1f} = {b / a:.2f}x" if a else "" for a, b in zip(peer, ours, strict=True)
    ]
    print(f"| {label} | {cells[0]} | {cells[1]} | {share} |", flush=True)


def race(label: str, game: Contest, prefill: int = 512, depth: int = 0, ranks: int = 1) -> None:
    """A decode is short enough to fall within one slow spell of a machine, so it gets turns."""

    def turn(prompt: int) -> tuple[float, ...]:
        rates = *game.peer(prompt, depth), *game.ours(prompt, depth, ranks=ranks)
        # In a process of its own, since a child's peak of memory starts from its parent's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return *rates, pool.submit(read_bandwidth).result()

    turns = [turn(prefill), *(turn(1) for _ in range(0 if depth else TURNS - 1))]
    _, peer, _, ours, most = np.median(turns, axis=0)
    size = CostModel(Manifest.read(game.model).header).loads(depth + DECODE // 2).read.sum()
    share = f"{ours * size / most:.0%} of {most / 1e9:.0f} GB/s"
    show(label, (turns[0][0], peer), (turns[0][2], ours), share)


def formats(_: Contest) -> None:
    for format in FORMATS:
        with contest(BASE, format) as game:
            race(format, game)
        if quant := MIXES.get(format):
            with contest(BASE, format, quant) as game:
                race(f"`{quant}` beside {format}", game)


def low_bits(_: Contest) -> None:
    for source, format in product((BASE, GRANITE), LOW_BITS):
        with contest(source, format) as game:
            race(f"{Path(source).name}, {format}", game)


def avx2(_: Contest) -> None:
    for format in ("Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0") * AVX2_KERNELS.exists():
        with contest(BASE, format) as game:
            race(f"{format}, both held to AVX2", replace(game, is_held_to_avx2=True))


def models(_: Contest) -> None:
    small = [(SMOLLM2.format(size), "Q4_0") for size in ("135M", "360M")]
    for source, format in (*small, (GRANITE, "Q4_0"), (GRANITE, "Q4_K_M"), (SHAPE, "Q4_0")):
        with contest(source, format) as game:
            race(f"{Path(source).name}, {format}", game)


def recurrent(_: Contest) -> None:
    for name in ("qwen3.5-27b", "qwen3.5-35b-a3b"):
        with cut_down(name, 8) as game:
            race(label := f"8 layers of {name}, Q4_K_M", game)
            cost = float(output(sys.executable, HERE / "verify_cost.py", game.model))
            print(f"| {label}: a step with 3 drafts | | {cost:.2f} plain steps | |", flush=True)


def families(_: Contest) -> None:
    for name, layers, format, vocabulary in FAMILIES:
        with cut_down(name, layers, format, vocabulary) as game:
            label = f"{layers} layers of {name}, {format}, {vocabulary or 'all'} tokens"
            race(label, game)
            race(f"{label}, at depth 4096", game, 32, 4096)


def lengths(game: Contest) -> None:
    for prefill, depth in ((16, 0), (4096, 0), (512, 4096)):
        race(f"a prompt of {prefill} at depth {depth}", game, prefill, depth)


def sequences(game: Contest) -> None:
    for count in (8, 16):
        show(f"{count} sequences", game.peer(1, 64, count), game.ours(1, 64, count))
    race(f"{CORES} ranks of 1 thread", game, ranks=CORES)


def interfaces(game: Contest) -> None:
    def by_http() -> float:
        options = {"max_tokens": 4 * DECODE, "ignore_eos": True, "temperature": 0}
        return 4 * DECODE / serving.over_http(game.model, 1, ["b"], options)[1]

    ways = {"`spmd.infer`": game.decode_by_command, "`spmd.LLM`": game.decode_by_python}
    for label, decode in (ways | {"HTTP, streamed, with its prompt": by_http}).items():
        peer, ours = np.median([(game.peer(1)[1], decode()) for _ in range(TURNS)], axis=0)
        show(f"through {label}", (0, peer), (0, ours))


def start(game: Contest) -> None:
    with tempfile.TemporaryDirectory() as folder:
        cold, started = game.start(SPMD_CACHE=folder)[0], time.perf_counter()
        output(sys.executable, "-m", "spmd.repack", BASE, Path(folder, "m.h5"), "--quant", "q4_0")
        repack = time.perf_counter() - started
    warm, memory = np.median([game.start() for _ in range(5)], axis=0)
    print(f"\nFirst token: {warm:.2f} s warm, {cold:.0f} s the first time. Repack: {repack:.0f} s.")
    print(f"Peak memory: {memory / 1e6:.0f} MB; llama.cpp's is {game.peer_memory() / 1e6:.0f}.")


def table(*sections: Section) -> None:
    """Cells are spmd's tokens/s over llama.cpp's, for SmolLM2-1.7B in Q4_0 unless named."""
    print("| | prefill | decode | of read speed |\n| --- | --- | --- | --- |", flush=True)
    needs_base = not sections or {*sections} & {"lengths", "sequences", "interfaces", "start"}
    with contest(BASE, "Q4_0") if needs_base else nullcontext() as game:
        for section in sections or get_args(Section):
            globals()[section](game)


if __name__ == "__main__":
    cyclopts.run(table)
