"""Prints size and KL divergence for calibrated quants, and for llama.cpp's types with an imatrix.

python benchmarks/divergence.py model.F16.gguf valid.txt test.txt IQ2_M IQ3_M Q4_K_S

Both sides learn from the same first windows of one text, and are judged on another by the same
code. Run tools/build-llama-cpp first; PEERS names the folder that it was given.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import cyclopts
import tokenizers
from commands import output

from spmd.calibration.text import WINDOW
from spmd.cli.display import print_table
from spmd.io.model_file import Manifest
from spmd.io.sources.gguf_header import read_gguf
from spmd.io.sources.opening import open_source

PROGRAMS = Path(os.environ.get("PEERS", "~/.cache/spmd-peers"), "bin").expanduser()


def compare(
    model: Path,
    calibration: Path,
    held_out: Path,
    *types: str,
    quants: tuple[str, ...] = ("q2", "q3", "q4"),
    calibration_windows: int = 32,
    windows: int = 8,
) -> None:
    def scores(quantized: Path) -> list[str]:
        flags = "--model", quantized, "--reference", model, "--text", held_out, "--windows", windows
        found = json.loads(output(sys.executable, "-m", "spmd.perplexity", "--json", *flags))
        return [f"{found['kl_divergence']:.4f}", f"{found['same_top_token']:.1%}"]

    rows, repack = [], (sys.executable, "-m", "spmd.repack")
    with tempfile.TemporaryDirectory() as folder:
        text, imatrix, ours, theirs = (
            Path(folder, name) for name in ("text", "imatrix.gguf", "model.h5", "model.gguf")
        )
        whole, tokenizer_json = calibration.read_text(), open_source(str(model)).text.tokenizer_json
        offsets = tokenizers.Tokenizer.from_str(tokenizer_json).encode(whole).offsets
        text.write_text(whole[: offsets[calibration_windows * WINDOW + 4][1]])
        for quant in quants:
            output(*repack, model, ours, "--quant", quant, "--calibrate", text)
            size = Manifest.read(ours).header.bytes_by_format().total()
            rows.append(["spmd", quant, f"{size / 1e6:.0f}", *scores(ours)])
        output(PROGRAMS / "llama-imatrix", "-m", model, "-f", text, "-o", imatrix, "-c", WINDOW)
        for name in types:
            output(PROGRAMS / "llama-quantize", "--imatrix", imatrix, model, theirs, name)
            size = sum(each.size for each in read_gguf([theirs])[1].values())
            output(*repack, theirs, ours)
            rows.append(["llama.cpp", name, f"{size / 1e6:.0f}", *scores(ours)])
    print_table(("by", "quant", "MB", "KL divergence", "same top token"), rows, sys.stdout)


if __name__ == "__main__":
    cyclopts.run(compare)
