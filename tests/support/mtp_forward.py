"""Qwen3.5's multi-token head in plain NumPy, from a checkpoint's tensors. transformers skips it."""

import numpy as np

from support import tiny

CONFIGS = {
    "dense": tiny.CONFIGS["qwen3.5"] | {"mtp_num_hidden_layers": 1},
    "moe": tiny.CONFIGS["qwen3-next"] | {"mtp_num_hidden_layers": 1, "tie_word_embeddings": True},
}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class Head:
    def __init__(self, config):
        self.config = config
        self.weights = {name: value.astype(float) for name, value in tiny.weights(config).items()}
        self.embedding = self.weights["model.embed_tokens.weight"]
        self.output = self.weights.get("lm_head.weight", self.embedding)

    def hidden_of(self, logits):
        """The target's final hidden states. Its logits give them away, being more in number."""
        return logits @ np.linalg.pinv(self.output.T)

    def logits(self, tokens, hidden, draft):
        """For the token after `tokens` and `draft`. `hidden` is the target's, of `tokens`."""
        previous = np.vstack([np.zeros_like(hidden[0]), hidden[: len(tokens) - 1]])
        for count in range(len(draft) + 1):
            previous = np.vstack([previous, self.forward(tokens + draft[:count], previous)])
        return previous[-1] @ self.output.T

    def forward(self, tokens, previous):
        """The head's own hidden state after the last token."""
        embedded = self.norm(self.embedding[tokens], "pre_fc_norm_embedding")
        x = self.linear(np.hstack([embedded, self.norm(previous, "pre_fc_norm_hidden")]), "fc")
        x = x[-1] + self.attend(self.norm(x, "layers.0.input_layernorm"))
        x = x + self.feed(self.norm(x, "layers.0.post_attention_layernorm"))
        return self.norm(x, "norm")

    def attend(self, x):
        size, heads = self.config["head_dim"], self.config["num_attention_heads"]
        q, k, v = (self.linear(x, f"layers.0.self_attn.{n}_proj") for n in "qkv")
        q, gate = np.split(q.reshape(len(x), heads, 2 * size), 2, -1)
        k, v = (a.reshape(len(x), -1, size) for a in (k, v))
        q = self.rotate(self.norm(q, "layers.0.self_attn.q_norm"))
        k = self.rotate(self.norm(k, "layers.0.self_attn.k_norm"))
        k, v = (a.repeat(heads // a.shape[1], axis=1) for a in (k, v))
        shares = np.exp(np.einsum("hd,phd->ph", q[-1], k) / size**0.5)
        attended = np.einsum("ph,phd->hd", shares / shares.sum(0), v) * sigmoid(gate[-1])
        return self.linear(attended.ravel(), "layers.0.self_attn.o_proj")

    def rotate(self, x):
        half = x.shape[-1] // 8  # a quarter of a head turns
        angles = np.outer(range(len(x)), self.config["rope_theta"] ** -(np.arange(half) / half))
        turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles[:, None])
        return np.concatenate([turned.real, turned.imag, x[..., 2 * half :]], -1)

    def feed(self, x):
        if "num_experts" not in self.config:
            return self.mlp(x, "layers.0.mlp")
        scores = np.exp(self.linear(x, "layers.0.mlp.gate"))
        chosen = np.argsort(-scores)[: self.config["num_experts_per_tok"]]
        routed = sum(scores[n] * self.mlp(x, f"layers.0.mlp.experts.{n}") for n in chosen)
        gate = sigmoid(self.linear(x, "layers.0.mlp.shared_expert_gate"))
        return routed / scores[chosen].sum() + gate * self.mlp(x, "layers.0.mlp.shared_expert")

    def mlp(self, x, name):
        gate, up = (self.linear(x, f"{name}.{n}_proj") for n in ("gate", "up"))
        return self.linear(gate * sigmoid(gate) * up, f"{name}.down_proj")

    def linear(self, x, name):
        return x @ self.weights[f"mtp.{name}.weight"].T

    def norm(self, x, name):
        x = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + self.config["rms_norm_eps"])
        return x * (1 + self.weights[f"mtp.{name}.weight"])
