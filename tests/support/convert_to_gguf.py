"""Runs llama.cpp's converter, given its folder and then its arguments. Needs torch."""

import runpy
import sys

folder = sys.argv.pop(1)
sys.path[:0] = [folder, f"{folder}/gguf-py"]

from conversion.base import TextModel  # noqa: E402

# It knows pre-tokenizers by a hash of their output, and the byte tokenizer's is not among them.
TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
# Nor has it any family's own tokens.
PREPARE = TextModel.prepare_metadata


def prepare_metadata(model, *arguments, **options):
    model.set_vocab = model._set_vocab_gpt2
    PREPARE(model, *arguments, **options)


TextModel.prepare_metadata = prepare_metadata
runpy.run_path(f"{folder}/convert_hf_to_gguf.py", run_name="__main__")
