"""DeciLM in plain NumPy, from its checkpoint's tensors. transformers does not have it."""

import numpy as np

from support import tiny


def logits(config, tokens):
    weights = {name: value.astype(float) for name, value in tiny.weights(config).items()}
    size, heads = config["head_dim"], config["num_attention_heads"]
    angles = np.outer(range(len(tokens)), config["rope_theta"] ** -(np.arange(0, size, 2) / size))

    def norm(x, name):
        return (
            x / np.sqrt(np.mean(x**2, -1, keepdims=True) + config["rms_norm_eps"]) * weights[name]
        )

    def attend(x, w):
        q, k, v = (
            (x @ w(f"self_attn.{n}_proj").T).reshape(len(x), -1, size).swapaxes(0, 1) for n in "qkv"
        )
        q, k = (
            (a[..., : size // 2] + 1j * a[..., size // 2 :]) * np.exp(1j * angles) for a in (q, k)
        )
        k, v = (a.repeat(heads // len(a), axis=0) for a in (k, v))
        shares = np.tril(np.exp((q @ k.conj().swapaxes(1, 2)).real / size**0.5))
        return np.hstack(shares / shares.sum(-1, keepdims=True) @ v) @ w("self_attn.o_proj").T

    def feed(x, w):
        gate = x @ w("mlp.gate_proj").T
        return (gate / (1 + np.exp(-gate)) * (x @ w("mlp.up_proj").T)) @ w("mlp.down_proj").T

    x = weights["model.embed_tokens.weight"][tokens]
    for n, block in enumerate(config["block_configs"]):

        def w(name, n=n):
            return weights[f"model.layers.{n}.{name}.weight"]

        for half, its_norm, linear, full in (
            (block["attention"], "input_layernorm", "self_attn.linear_attn", attend),
            (block["ffn"], "post_attention_layernorm", "mlp.linear_mlp", feed),
        ):
            if not half.get("no_op"):
                normed = norm(x, f"model.layers.{n}.{its_norm}.weight")
                x = x + (
                    normed @ w(linear).T if half.get("replace_with_linear") else full(normed, w)
                )
    return norm(x, "model.norm.weight") @ weights["lm_head.weight"].T
