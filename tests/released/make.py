"""Writes the files of a release, with their results: `python tests/released/make.py FOLDER`.

Run it once, with the release installed, whenever a release brings a new format version. The
folders that it wrote earlier never change.
"""

import json
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import batches, gguf_files, jobs, tiny
from support.gguf_files import Kind

TOKENS = tiny.TOKENS[:40]
PROMPT = "--prompt", "Hello", "--max-tokens", 12, "--seed", 1, "--ignore-eos"
REPACKED = {
    "mixture-q4": (tiny.CONFIGS["qwen3-moe-mixed"], "q4"),
    "window-q8_0": (tiny.CONFIGS["qwen2-window"], "q8_0"),
    "granite-moe-q4_0": (tiny.CONFIGS["granite-moe"] | {"intermediate_size": 64}, "q4_0"),
    "deci-q5": (tiny.CONFIGS["deci-odd"] | {"hidden_size": 64}, "q5"),
    # An FFN that is wide enough for panels of 64 columns.
    "wide-q4": (
        tiny.CONFIGS["llama3"]
        | {"hidden_size": 32, "intermediate_size": 3072, "num_hidden_layers": 1},
        "q4",
    ),
}
GGUF_KINDS = {
    "token_embd": Kind.Q4_0,
    "blk.0.attn_q": Kind.F16,
    "blk.0.attn_k": Kind.F32,
    "blk.0.attn_v": Kind.BF16,
    "blk.0.attn_output": Kind.Q4_1,
    "blk.0.ffn_gate": Kind.Q4_K,
    "blk.0.ffn_up": Kind.Q5_K,
    "blk.0.ffn_down": Kind.Q6_K,
    "blk.1.attn_q": Kind.Q5_0,
    "blk.1.attn_k": Kind.Q5_1,
    "blk.1.attn_v": Kind.Q8_0,
}


def write_every_gguf_type(path):
    config = tiny.BASE | {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2}
    config |= {"num_key_value_heads": 1, "tie_word_embeddings": True}
    architecture, tensors = gguf_files.gguf_tensors(config)
    writer = gguf.GGUFWriter(path, architecture)
    keys = {f"{architecture}.{k}": v for k, v in gguf_files.gguf_keys(config).items()}
    for key, value in (keys | gguf_files.text_keys(config["vocab_size"])).items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for seed, (name, values) in enumerate(tensors.items()):
        kind = GGUF_KINDS.get(name.removesuffix(".weight"), Kind.Q4_0)
        if values.ndim == 1:
            writer.add_tensor(name, values)
        elif kind.name.endswith("_K"):  # the gguf package cannot round to these
            blocks = gguf_files.random_blocks(kind, values.shape, seed)
            writer.add_tensor(name, blocks, raw_dtype=kind)
        else:
            writer.add_tensor(name, gguf.quants.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_models(folder, scratch):
    sources = {"gguf-types": [write_every_gguf_type(scratch / "types.gguf")]}
    for name, (config, quant) in REPACKED.items():
        sources[name] = [tiny.write_checkpoint(scratch / name, config), "--quant", quant]
    for name, (source, *flags) in sources.items():
        model = folder / f"{name}.h5"
        jobs.run(jobs.python("-m", "spmd.repack", source, model, *flags))
        np.save(folder / f"{name}.npy", jobs.logits([(model, TOKENS)])[0][tiny.KEPT])


def write_plan(folder, model):
    flags = "--model", model, "--stages", 2, "--shares", "2,1,2", "--save", folder / "plan.json"
    jobs.run(jobs.python("-m", "spmd.plan", "--ranks", 3, *flags))
    (answer,) = jobs.infer(model, *PROMPT, "--plan", folder / "plan.json", ranks=3)
    kept = {"token_ids": answer["token_ids"], "layers": [r["layers"] for r in answer["ranks"]]}
    (folder / "plan-answer.json").write_text(json.dumps(kept) + "\n")


def write_half_done_job(folder, model):
    files = "--input", batches.write_requests(folder, 8), "--output", folder / "half.jsonl"
    jobs.run(jobs.python("-m", "spmd.infer", "--model", model, *files, "--top-k", 20))
    whole = (folder / "half.jsonl").read_bytes()
    (folder / "whole.jsonl").write_bytes(whole)
    lines = whole.splitlines(keepends=True)
    (folder / "half.jsonl").write_bytes(b"".join(lines[:4]) + lines[4][:20])  # as a kill leaves it


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        write_models(folder, Path(scratch))
    write_plan(folder, folder / "mixture-q4.h5")
    write_half_done_job(folder, folder / "mixture-q4.h5")
