"""Qwen3.5's and GLM's multi-token heads in plain NumPy, from a checkpoint's tensors."""

import numpy as np

from support import cases, tiny

CONFIGS = {
    "dense": tiny.CONFIGS["qwen3.5"] | {"mtp_num_hidden_layers": 1},
    "moe": tiny.CONFIGS["qwen3-next"] | {"mtp_num_hidden_layers": 1, "tie_word_embeddings": True},
}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


class Head:
    TURNED, NORM_CENTER = 1 / 4, 1  # the share of a head that rope turns; what norms add

    def __init__(self, config, weights):
        self.config = config
        self.weights = {name: value.astype(float) for name, value in weights.items()}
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
        q, *gates = np.split(q.reshape(len(x), heads, -1), q.shape[1] // (heads * size), -1)
        k, v = (a.reshape(len(x), -1, size) for a in (k, v))
        q = self.rotate(self.norm(q, "layers.0.self_attn.q_norm"))
        k = self.rotate(self.norm(k, "layers.0.self_attn.k_norm"))
        k, v = (a.repeat(heads // a.shape[1], axis=1) for a in (k, v))
        shares = np.exp(np.einsum("hd,phd->ph", q[-1], k) / size**0.5)
        attended = np.einsum("ph,phd->hd", shares / shares.sum(0), v)
        attended *= sigmoid(gates[0][-1]) if gates else 1
        return self.linear(attended.ravel(), "layers.0.self_attn.o_proj")

    def rotate(self, x):
        half = int(x.shape[-1] * self.TURNED) // 2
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
        return x @ self.weights[f"mtp.{name}.weight"].T + self.weights.get(f"mtp.{name}.bias", 0)

    def norm(self, x, name):
        x = x / np.sqrt(np.mean(x**2, -1, keepdims=True) + self.config["rms_norm_eps"])
        return x * (self.NORM_CENTER + self.weights[f"mtp.{name}.weight"])


class GlmHead(Head):
    TURNED, NORM_CENTER = 1 / 2, 0

    def __init__(self, name):
        case, renamed = cases.all_cases()[name], {}
        layer = f"model.layers.{case.config['num_hidden_layers']}."
        own = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "eh_proj": "fc"}
        own["shared_head.norm"] = "norm"
        for key, values in case.publish(cases.weights(name)).items():
            module, kind = key.removeprefix(layer).rsplit(".", 1)
            as_in_qwen = f"mtp.{own.get(module, f'layers.0.{module}')}.{kind}"
            renamed[as_in_qwen if key.startswith(layer) else key] = values
        super().__init__(case.config, renamed)

    def feed(self, x):
        config, scores = self.config, sigmoid(self.linear(x, "layers.0.mlp.gate"))
        biased = scores + self.weights["mtp.layers.0.mlp.gate.e_score_correction_bias"]
        groups = biased.reshape(config["n_group"], -1)
        groups[np.argsort(np.sort(groups)[:, -2:].sum(1))[: -config["topk_group"]]] = -np.inf
        chosen = np.argsort(-groups.ravel())[: config["num_experts_per_tok"]]
        routed = sum(scores[n] * self.mlp(x, f"layers.0.mlp.experts.{n}") for n in chosen)
        routed *= config["routed_scaling_factor"] / scores[chosen].sum()
        return routed + self.mlp(x, "layers.0.mlp.shared_experts")


def head(name):
    return Head(CONFIGS[name], tiny.weights(CONFIGS[name])) if name in CONFIGS else GlmHead(name)
