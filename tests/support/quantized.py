"""Tiny checkpoints as each quantising library writes them, and the values that they stand for."""

import ml_dtypes
import numpy as np

from support import tiny

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
WIDE |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
WIDE |= {"head_dim": 32, "linear_value_head_dim": 32}
FP4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def widened(name):
    """A tiny model whose matrices are whole groups wide."""
    return {key: WIDE.get(key, value) for key, value in tiny.CONFIGS[name].items()}


def words(fields, bits, order=None):
    """Packs along the last axis, from each word's low bits up."""
    fields = fields.astype(np.int64).reshape(*fields.shape[:-1], -1, 32 // bits)
    packed = (fields[..., order or slice(None)] << np.arange(0, 32, bits)).sum(-1)
    return packed.astype(np.uint32).view(np.int32)


def integers(rng, shape, bits, group, symmetric, dtype, shuffled=False):
    group = shape[1] if group == -1 else group
    groups = np.arange(shape[1], dtype=np.int32) // group
    groups = rng.permutation(groups) if shuffled else groups
    codes, grid = rng.integers(0, 2**bits, shape), (shape[0], groups.max() + 1)
    zeros = np.full(grid, 2 ** (bits - 1)) if symmetric else rng.integers(0, 2**bits, grid)
    scales = rng.uniform(1, 2, grid) * 2.0**-bits * shape[1] ** -0.5
    scales[0] *= 2.0**-15  # a row that is nearly dead, whose scales f16 cannot hold
    scales = scales.astype(dtype)
    values = (codes - zeros[:, groups]).astype("f4") * scales.astype("f4")[:, groups]
    return codes, zeros, scales, groups, values


def gptq(bits=4, group=128, sym=True, desc_act=False, format="gptq", dtype=np.float16):
    def module(rng, shape):
        codes, zeros, scales, groups, values = integers(
            rng, shape, bits, group, sym, dtype, desc_act
        )
        ones = words(np.ones_like(zeros.T), bits) * (format == "gptq")
        parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits) - ones}
        return parts | {"scales": scales.T, "g_idx": groups}, values

    keys = {"bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}
    return {"quant_method": "gptq", "checkpoint_format": format, **keys}, module


def awq(group=128, dtype=np.float16):
    def module(rng, shape):
        codes, zeros, scales, _, values = integers(rng, shape, 4, group, False, dtype)
        codes, zeros = (words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (codes, zeros))
        return {"qweight": codes, "qzeros": zeros, "scales": scales.T}, values

    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}, module


def compressed(format, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": group}}


def packed(bits=4, group=128, symmetric=True, actorder=None, dtype=ml_dtypes.bfloat16):
    def module(rng, shape):
        *parts, values = integers(rng, shape, bits, group, symmetric, dtype, actorder == "group")
        codes, zeros, scales, groups = parts
        parts = {"weight_packed": words(codes, bits), "weight_scale": scales}
        parts |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
        parts |= {"weight_g_idx": groups} if actorder == "group" else {}
        return parts | {"weight_shape": np.array(shape)}, values

    keys = {"num_bits": bits, "symmetric": symmetric, "actorder": actorder}
    keys |= {"strategy": "channel"} if group == -1 else {"strategy": "group", "group_size": group}
    return compressed("pack-quantized", **keys), module


def int8():
    def module(rng, shape):
        codes, _, scales, _, values = integers(rng, shape, 8, -1, True, ml_dtypes.bfloat16)
        return {"weight": (codes - 128).astype(np.int8), "weight_scale": scales}, values

    return compressed("int-quantized", strategy="channel"), module


def fp8(config, by_row):
    def module(rng, shape):
        codes = rng.normal(0, 50, shape).astype(ml_dtypes.float8_e4m3fn)
        scales = rng.uniform(1e-3, 2e-3, (shape[0], 1) if by_row else ()) * np.ones(1)
        parts = {"weight": codes, "weight_scale": scales.astype("f4")}
        return parts | {"input_scale": np.ones(1, "f4")}, codes.astype("f4") * scales.astype("f4")

    return config, module


def fp8_blocks(block=32):
    """As DeepSeek stores it. The scales have few bits, so f16 holds the values."""

    def module(rng, shape):
        codes = rng.normal(0, 64, shape).astype(ml_dtypes.float8_e4m3fn)
        grid = [-(-length // block) for length in shape]
        scales = rng.integers(4, 12, grid).astype("f4") * 2 ** -round(9 + np.log2(shape[1]) / 2)
        values = (
            codes.astype("f4")
            * np.kron(scales, np.ones((block, block), "f4"))[: shape[0], : shape[1]]
        )
        return {"weight": codes, "weight_scale_inv": scales}, values

    keys = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [block, block]}
    return {"quant_method": "fp8", **keys}, module


def fp4_codes(rng, shape):
    codes = rng.integers(0, 16, shape, np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4, FP4[codes]


def mxfp4(is_compressed):
    def module(rng, shape):
        data, values = fp4_codes(rng, shape)
        powers = rng.integers(119, 123, (shape[0], shape[1] // 32), np.uint8)
        values *= powers.view(ml_dtypes.float8_e8m0fnu).astype("f4").repeat(32, 1)
        if is_compressed:
            return {"weight_packed": data, "weight_scale": powers}, values
        return {"weight_blocks": data.reshape(shape[0], -1, 16), "weight_scales": powers}, values

    config = compressed("mxfp4-pack-quantized", num_bits=4, type="float", group_size=32)
    return config if is_compressed else {"quant_method": "mxfp4"}, module


def nvfp4(is_compressed):
    def module(rng, shape):
        data, values = fp4_codes(rng, shape)
        scales = rng.uniform(0, 448, (shape[0], shape[1] // 16)).astype(ml_dtypes.float8_e4m3fn)
        divisor = np.array([2 ** rng.integers(13, 16)], "f4")  # so that any order of steps is exact
        values *= scales.astype("f4").repeat(16, 1) / divisor
        if is_compressed:
            parts = {"weight_packed": data, "weight_global_scale": divisor}
            return parts | {"weight_scale": scales, "input_global_scale": divisor}, values
        return {"weight": data, "weight_scale": scales, "weight_scale_2": 1 / divisor}, values

    config = compressed("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16)
    return config if is_compressed else {"quant_method": "modelopt", "quant_algo": "NVFP4"}, module


def quantize(method, name="llama", ignored=("in_proj_a", "in_proj_b", "in_proj_ba")):
    """Returns a model's config, its tensors as `method` stores them, and their values."""
    config, (quantization, module) = widened(name), method
    rng, stored, exact = np.random.default_rng(0), {}, {}
    for key, weights in tiny.weights(config).items():
        stem = key.removesuffix(".weight")
        exact[key] = weights.astype(np.float32)
        if "proj" in key and weights.ndim == 2 and not stem.endswith(ignored):
            parts, exact[key] = module(rng, weights.shape)
            stored |= {f"{stem}.{k}": np.ascontiguousarray(v) for k, v in parts.items()}
        else:
            stored[key] = weights.astype(ml_dtypes.bfloat16)
    return config | {"quantization_config": quantization}, stored, exact


def write_pair(folder, config, stored, exact):
    """Returns the quantised checkpoint, and one of its values in f32."""
    plain = config | {"quantization_config": None}
    return (
        tiny.write_checkpoint(folder / "quantized", config, stored),
        tiny.write_checkpoint(folder / "plain", plain, exact),
    )
