"""Writes llama.cpp's log-probabilities for the tiny DeciLM, given the folder of its binaries.

PYTHONPATH=tests python tests/golden/make_llama_cpp.py ~/.cache/spmd-peers/bin
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from support import tiny
from support.gguf_files import Kind, write_gguf

WINDOW = 128

with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    (folder / "text").write_bytes(bytes(np.random.RandomState(0).randint(97, 123, 300).tolist()))
    model = write_gguf(folder / "deci.gguf", tiny.CONFIGS["deci"], Kind.F32)
    flags = ["-c", str(WINDOW), "--chunks", "1", "-fa", "off", "--save-all-logits", folder / "out"]
    program = Path(sys.argv[1], "llama-perplexity")
    subprocess.run([program, "-m", model, "-f", folder / "text", *flags], check=True)
    saved = (folder / "out").read_bytes()

# After a header and the tokens, a row for each position in the second half but the last.
vocabulary = tiny.BASE["vocab_size"]
row = np.dtype([("step", "f4"), ("lowest", "f4"), ("steps", "u2", vocabulary)])
rows = np.frombuffer(saved, row, offset=20 + 4 * WINDOW)[::3]
np.savez(
    Path(__file__).with_name("deci-llama-cpp.npz"),
    tokens=np.frombuffer(saved, "i4", WINDOW, offset=20),
    positions=np.arange(WINDOW // 2, WINDOW - 1, 3),
    log_probabilities=rows["lowest"][:, None] + rows["step"][:, None] * rows["steps"],
)
