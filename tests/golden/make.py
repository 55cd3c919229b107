"""Writes the golden values with transformers. Needs torch, transformers and ml_dtypes.

PYTHONPATH=tests python -P tests/golden/make.py NAME...

A name is a case of `support/families`; one of `tiny.CONFIGS`, but for DeciLM, which transformers
lacks; or one of `REAL_MODELS`. A case's GGUF needs llama.cpp's source in $PEERS.
"""

import json
import re
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from support import cases, peers, tiny
from support.real_models import REAL_MODELS

HERE = Path(__file__).parent
TOWERS = "vision|visual|audio|multi_modal|mm_projector"
PROMPTS = [
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "Translate “naïve café” into 日本語, then count to 12 🙂",
]


def load(name, kind=AutoModelForCausalLM):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = kind.from_pretrained(name, **options)
    missing = [key for key in loading["missing_keys"] if not re.search(TOWERS, key)]
    assert not missing and not loading["unexpected_keys"], loading
    return model


def tiny_logits(name, tokens, kept):
    config = tiny.CONFIGS[name]
    kind = AutoModelForImageTextToText if config.get("is_wrapped") else AutoModelForCausalLM
    with tempfile.TemporaryDirectory() as folder:
        model = load(tiny.write_checkpoint(Path(folder, name), config), kind)
        return model(torch.tensor([tokens])).logits[0, kept]


def record_case(name, folder):
    case = cases.all_cases()[name]
    (folder / "config.json").write_text(json.dumps(case.config))
    kind = AutoModelForImageTextToText if "text_config" in case.config else AutoModelForCausalLM
    torch.manual_seed(0)
    kind.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder / "fresh")
    fresh = load_file(folder / "fresh/model.safetensors")
    skipped = sorted(key for key in fresh if re.search(TOWERS, key))[1:]
    kept = {key: describe(key, fresh[key]) for key in sorted(fresh.keys() - skipped)}
    lines = (f"{json.dumps(key)}: {json.dumps(each)}" for key, each in kept.items())
    (HERE / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    model = load(cases.write(folder / "plain", name, is_plain=True), kind)
    np.save(HERE / f"{name}.npy", model(torch.tensor([tiny.TOKENS])).logits[0, tiny.KEPT])
    if case.has_gguf:
        path, flags = HERE / f"{name}.gguf", ("--outtype", "f16", *case.converter_flags)
        peers.convert(sys.executable, cases.write(folder / name, name), path, *flags)
        assert path.stat().st_size < 400_000, f"{path} has {path.stat().st_size} bytes; shrink it"


def describe(name, fresh):
    """The arguments of `cases.draw`: a shape and, unless it is a matrix, a center."""
    if fresh.ndim > 1 and "bias" not in name:
        return [fresh.shape]
    return [fresh.shape, float(fresh.max()) if fresh.min() == fresh.max() else 0.0]


def real_answers(name):
    real = REAL_MODELS[name]
    model, tokenizer = load(real.repo), AutoTokenizer.from_pretrained(real.repo)
    for prompt in PROMPTS[: real.prompts]:
        inputs = tokenizer.apply_chat_template(
            [{"role": "system", "content": real.system}, {"role": "user", "content": prompt}],
            add_generation_prompt=True,
            return_tensors="pt",
        )
        with recorded_routing(model) as routing:
            done = model.generate(
                **inputs,
                do_sample=False,
                max_new_tokens=48,
                output_logits=True,
                return_dict_in_generate=True,
            )
        best = torch.cat(done.logits).topk(4)
        yield {
            "prompt": prompt,
            "prompt_ids": inputs["input_ids"][0].tolist(),
            "text": tokenizer.decode(best.indices[:, 0], skip_special_tokens=True),
            "best_ids": best.indices.tolist(),
            "best_logits": best.values.double().round(decimals=4).tolist(),
            "routing": routing,
        }


@contextmanager
def recorded_routing(model):
    """Gives a list for each MoE layer, which gets each token's experts as a bit mask."""
    routers = [module for name, module in model.named_modules() if name.endswith(".router")]
    routing = [[] for _ in routers]

    def record(masks, router, inputs, _):
        (weight,) = router.parameters()
        scores = inputs[0].flatten(0, -2) @ weight.T
        masks += (1 << scores.topk(model.config.num_experts_per_tok).indices).sum(-1).tolist()

    hooks = [
        r.register_forward_hook(partial(record, m)) for r, m in zip(routers, routing, strict=True)
    ]
    yield routing
    for hook in hooks:
        hook.remove()


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:]:
        if name in REAL_MODELS:
            lines = [json.dumps(answer) + "\n" for answer in real_answers(name)]
            (HERE / f"{name}.jsonl").write_text("".join(lines))
        elif name in cases.all_cases():
            with tempfile.TemporaryDirectory() as folder:
                record_case(name, Path(folder))
        else:
            np.save(HERE / f"{name}.npy", tiny_logits(name, tiny.TOKENS, tiny.KEPT))
        if name in tiny.RECURRENT:
            np.save(HERE / f"{name}-long.npy", tiny_logits(name, tiny.LONG_TOKENS, tiny.LONG_KEPT))
