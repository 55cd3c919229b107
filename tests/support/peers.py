"""Where llama.cpp is kept, and running its converter. This imports nothing of spmd."""

import json
import os
import subprocess
from pathlib import Path

PEERS = Path(os.environ.get("PEERS", "~/.cache/spmd-peers")).expanduser()


def convert(python, folder, path, *flags):
    """Writes the GGUF of a tiny checkpoint. `python` must have torch."""
    text = json.loads((config := folder / "tokenizer_config.json").read_text())
    config.write_text(json.dumps(text | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    script = Path(__file__).with_name("convert_to_gguf.py")
    command = [python, "-P", script, PEERS / "llama.cpp", folder, "--outfile", path, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return path
