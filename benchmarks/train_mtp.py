"""Trains a tiny Qwen3.5 with a multi-token head on spmd's own text, and writes its checkpoint.

python benchmarks/train_mtp.py FOLDER  # needs torch and transformers, and two minutes of one core

A model that small takes less time than Python's part of a step. So its FFNs are then widened with
zeros, and layers of zeros are added. They change no logit, but are read like any other weights.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer
from torch import nn
from torch.nn.functional import cross_entropy, pad
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

ROOT = Path(__file__).parents[1]
SOURCES = "docs/*.md", "spmd/*/*.py"
STEPS, BATCH, LENGTH, LEARNING_RATE = 1200, 8, 128, 6e-3
PADDED_LAYERS, PADDED_WIDTH = 24, 12288
LINEAR, FULL = "linear_attention", "full_attention"
CONFIG = {
    "model_type": "qwen3_5_text",
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, FULL],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 1024,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    "tie_word_embeddings": True,
    "eos_token_id": 0,
    "mtp_num_hidden_layers": 1,
}


class Head(qwen.Qwen3_5TextModel):
    """Its tensors have the names of a published checkpoint's."""

    def __init__(self) -> None:
        one_layer = CONFIG | {"num_hidden_layers": 1, "layer_types": [FULL]}
        super().__init__(qwen.Qwen3_5TextConfig(**one_layer))
        hidden, self.embed_tokens = CONFIG["hidden_size"], None
        self.pre_fc_norm_embedding = qwen.Qwen3_5RMSNorm(hidden)
        self.pre_fc_norm_hidden = qwen.Qwen3_5RMSNorm(hidden)
        self.fc = nn.Linear(2 * hidden, hidden, bias=False)

    def forward(self, embedded: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        previous = pad(hidden[:, :-1], (0, 0, 1, 0))
        normed = self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(previous)
        x = self.fc(torch.cat(normed, -1))
        return super().forward(inputs_embeds=x, use_cache=False).last_hidden_state


def train(tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    model, head = qwen.Qwen3_5TextModel(qwen.Qwen3_5TextConfig(**CONFIG)), Head()
    both = nn.ModuleDict({"model": model, "mtp": head})
    optimizer = torch.optim.AdamW(both.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, STEPS, pct_start=0.1)
    for step in range(1, STEPS + 1):
        rows = tokens[torch.randint(len(tokens) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
        embedded, table = model.embed_tokens(rows[:, :-1]), model.embed_tokens.weight
        hidden = model(inputs_embeds=embedded, use_cache=False).last_hidden_state
        logits = [(each @ table.T).flatten(0, 1) for each in (hidden, head(embedded, hidden))]
        own, of_head = (cross_entropy(each, rows[:, 1:].flatten()) for each in logits)
        (own + of_head).backward()
        nn.utils.clip_grad_norm_(both.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            agreed = (logits[0].argmax(1) == logits[1].argmax(1)).float().mean()
            print(f"step {step}: loss {own:.2f}, the head's {of_head:.2f}; they agree {agreed:.0%}")
    return both.state_dict()


def padded(trained: dict[str, torch.Tensor]) -> tuple[dict[str, object], dict[str, torch.Tensor]]:
    tensors, extra = {}, PADDED_WIDTH - CONFIG["intermediate_size"]
    for name, values in trained.items():
        sides = (0, extra) if "down_proj" in name else (0, 0, 0, extra) if "mlp" in name else (0, 0)
        tensors[name] = pad(values, sides).bfloat16()
    kinds = [FULL if n % 4 == 1 else LINEAR for n in range(PADDED_LAYERS)]
    for n in range(CONFIG["num_hidden_layers"], PADDED_LAYERS):
        like = f"model.layers.{CONFIG['layer_types'].index(kinds[n])}."
        for name in [each for each in trained if each.startswith(like)]:
            tensors[name.replace(like, f"model.layers.{n}.")] = torch.zeros_like(tensors[name])
    sizes = {"num_hidden_layers": PADDED_LAYERS, "intermediate_size": PADDED_WIDTH}
    return CONFIG | sizes | {"layer_types": kinds}, tensors


def main(folder: Path) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    texts = [path.read_text() for pattern in SOURCES for path in sorted(ROOT.glob(pattern))]
    tokenizer, specials = ByteLevelBPETokenizer(), ["<|endoftext|>"]
    tokenizer.train_from_iterator(texts, CONFIG["vocab_size"], 2, False, specials)
    tokens = torch.tensor([id for text in texts for id in (*tokenizer.encode(text).ids, 0)])
    config, tensors = padded(train(tokens))
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
