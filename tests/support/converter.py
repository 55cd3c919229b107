"""Tiny models through llama.cpp's own converter."""

import json
import os

import pytest

from support import peers, tiny

ARCHITECTURES = {
    "qwen3.5": "Qwen3_5ForConditionalGeneration",
    "qwen3.5-moe": "Qwen3_5MoeForConditionalGeneration",
    "qwen3-next": "Qwen3NextForCausalLM",
}


def converted(folder, name, config):
    """The GGUF that llama.cpp's converter makes of a tiny model."""
    python, source = os.environ.get("TORCH_PYTHON"), peers.PEERS / "llama.cpp"
    if not python or not source.exists():
        pytest.skip("needs llama.cpp's source, and in TORCH_PYTHON a Python for its converter")
    tiny.write_checkpoint(folder, config)
    raw = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(raw | {"architectures": [ARCHITECTURES[name]]}))
    flags = () if config.get("mtp_num_hidden_layers") else ("--no-mtp",)
    return peers.convert(
        python, folder, folder.with_name(f"{name}.gguf"), "--outtype", "f32", *flags
    )
