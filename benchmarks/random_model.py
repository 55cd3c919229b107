"""Writes a model file of random weights, which times like a real model of its shape.

python benchmarks/random_model.py tests/shapes/qwen3-8b model.h5 --quant q4_0
"""

from functools import cache
from pathlib import Path

import cyclopts
import numpy as np
from shapes import read_family
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from spmd.config import Quant
from spmd.io.cache_folder import cache_folder
from spmd.io.header import Header
from spmd.io.mixes import formats_for
from spmd.io.model_file import Provenance
from spmd.io.writer import writing
from spmd.kernels.format_registry import FORMATS
from spmd.kernels.formats import Matrix
from spmd.kernels.quantize import Quantizer
from spmd.kernels.runtime import isa
from spmd.kernels.runtime.compiler import Compiler
from spmd.text.spec import SamplingDefaults, TextSpec

ROWS = 1024  # drawn once for each shape, and then repeated


def byte_tokenizer(size: int) -> str:
    """Every id has text, so that sampling has the whole vocabulary to choose from."""
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"<{n}>" for n in range(256, size))]
    tokenizer = Tokenizer(models.BPE({word: id for id, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer.to_str()


def write(
    folder: Path,
    out: Path,
    *,
    quant: Quant = "q4_0",
    layers: int | None = None,
    vocabulary: int | None = None,
) -> None:
    spec, rng = read_family(folder, layers, vocabulary).spec(), np.random.default_rng(0)
    text = TextSpec("{{ messages[-1].content }}", {}, (), SamplingDefaults())
    header = Header.new(spec, text, quant, formats_for(spec, quant))
    quantizer = Quantizer(Compiler(isa.available()[0], cache_folder("kernels")))

    @cache
    def rows(count: int, columns: int, panels: int, format: str) -> Matrix:
        weights = rng.standard_normal((count, columns), np.float32) * np.float32(columns**-0.5)
        return quantizer.encode(weights, FORMATS[format], panels)

    with writing(out, header, byte_tokenizer(spec.vocabulary), Provenance()) as writer:
        for tensor in spec.tensors():
            if not (columns := tensor.columns):
                value = -1 if tensor.role == "decay_rate" else 1  # or a state would grow forever
                writer.write_vector(tensor, np.full(tensor.rows.length, value, np.float32))
                continue
            for expert in range(tensor.stacked):
                for first in range(0, tensor.rows.length, ROWS):
                    shape = min(ROWS, tensor.rows.length - first), columns.length, columns.units
                    matrix = rows(*shape, header.formats[tensor.name])
                    writer.write_rows(tensor, expert, first, matrix)


if __name__ == "__main__":
    cyclopts.run(write)
