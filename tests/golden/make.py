"""Writes the golden values with transformers. Needs torch, transformers and ml_dtypes.

PYTHONPATH=tests python -P tests/golden/make.py [tiny] [real]
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import tiny

HERE = Path(__file__).parent
REAL_MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
SYSTEM = "You are a helpful assistant."  # some templates' own has today's date in it
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Translate “naïve café” into 日本語, then count to 12 🙂",
]


def load(name):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = AutoModelForCausalLM.from_pretrained(name, **options)
    assert not loading["missing_keys"] and not loading["unexpected_keys"], loading
    return model


def tiny_logits():
    with tempfile.TemporaryDirectory() as folder:
        for name, config in tiny.CONFIGS.items():
            if "block_configs" in config:  # DeciLM is not in transformers
                continue
            model = load(tiny.write_checkpoint(Path(folder, name), config))
            np.save(HERE / f"{name}.npy", model(torch.tensor([tiny.TOKENS])).logits[0, tiny.KEPT])


def real_answers(repo):
    model, tokenizer = load(repo), AutoTokenizer.from_pretrained(repo)
    for prompt in PROMPTS:
        inputs = tokenizer.apply_chat_template(
            [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}],
            add_generation_prompt=True,
            return_tensors="pt",
        )
        done = model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=48,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(done.logits).topk(4)
        yield {
            "system": SYSTEM,
            "prompt": prompt,
            "prompt_ids": inputs["input_ids"][0].tolist(),
            "text": tokenizer.decode(best.indices[:, 0], skip_special_tokens=True),
            "best_ids": best.indices.tolist(),
            "best_logits": best.values.double().round(decimals=4).tolist(),
        }


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    wanted = sys.argv[1:] or ["tiny", "real"]
    if "tiny" in wanted:
        tiny_logits()
    if "real" in wanted:
        for name, repo in REAL_MODELS.items():
            lines = [json.dumps(answer) + "\n" for answer in real_answers(repo)]
            (HERE / f"{name}.jsonl").write_text("".join(lines))
