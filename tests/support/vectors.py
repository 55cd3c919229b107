"""llama.cpp's tokenizer test vectors."""

from pathlib import Path

from support import jobs


def tokenizer_vectors(name):
    """The path of a GGUF file that holds only a vocabulary, some texts, and their token ids."""
    path = jobs.PEERS / f"llama.cpp/models/ggml-vocab-{name}.gguf"
    if not path.exists():
        jobs.lacks("llama.cpp's source; run benchmarks/tools/fetch-llama-cpp")
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    lines = Path(f"{path}.out").read_text().splitlines()
    return path, texts, [list(map(int, line.split())) for line in lines]
