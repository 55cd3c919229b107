"""A checkpoint's `quantization_config`, as the schemes by which its matrices may be stored.

Which modules are quantised shows in their tensors. Activations and the KV cache keep our own
precision, so what a config says of them is passed over.
"""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from spmd.errors import UserError

Side = Annotated[int, Meta(ge=1, le=1 << 21)]
GroupSize = Annotated[int, Meta(ge=-1, le=1 << 21)]  # -1 for a whole row
Bits = Literal[2, 4, 8]
Layout = Literal["fp8", "int8", "packed", "gptq", "gptq_v2", "awq", "mxfp4", "nvfp4"]
type Block = tuple[int, int]  # the rows and columns that share a scale; 0 for all of them
TENSOR, ROW = (0, 0), (1, 0)
# Each of these means that the stored matrices are not the model's own.
TRANSFORMS = "transform_config", "moe_sparsity_config", "rotation", "adapter", "is_marlin_format"


class Scheme(NamedTuple):
    layout: Layout
    block: Block
    bits: int = 8
    is_symmetric: bool = True
    is_act_order: bool = False  # a group's columns are not neighbours
    targets: tuple[str, ...] = ()  # compressed-tensors' modules: names, "re:" patterns or classes

    def names(self, module: str) -> bool:
        return any(
            re.match(each[3:], module) if each.startswith("re:") else each == module
            for each in self.targets
        )


def read_schemes(raw: Any) -> list[Scheme]:
    if raw is None:
        return []
    config = msgspec.convert(raw, dict[str, Any])
    method = config.get("quant_method", "modelopt" if "quant_algo" in config else None)
    if not (reader := METHODS.get(str(method))):
        raise _unsupported("quant_method", method, f"; the methods are {', '.join(METHODS)}")
    for key in TRANSFORMS:
        if config.get(key):
            raise _unsupported(key, config[key])
    try:
        return reader(config)
    except (msgspec.ValidationError, re.error) as error:
        raise UserError(f"this {method} quantization_config is not supported: {error}") from None


def _unsupported(key: str, value: object, more: str = "") -> UserError:
    return UserError(f"a quantization_config with {key}={value!r:.40} is not supported{more}")


class _Fp8(Struct):
    weight_block_size: tuple[Side, Side] | None = None
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"


def _fp8(config: dict[str, Any]) -> list[Scheme]:
    block = msgspec.convert(config, _Fp8).weight_block_size
    # Where the key is absent, transformers means blocks of 128 and vLLM means none.
    return [Scheme("fp8", each) for each in ([block] if block else [TENSOR, ROW, (128, 128)])]


class _Gptq(Struct):
    bits: Bits
    group_size: GroupSize = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False  # act-order, but the groups were fixed before it
    format: Literal["gptq", "gptq_v2"] = "gptq"
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    pack_dtype: Literal["int32"] = "int32"
    dynamic: dict[str, Any] | None = None


def _gptq(config: dict[str, Any]) -> list[Scheme]:
    gptq = msgspec.convert(config, _Gptq)
    for pattern in gptq.dynamic or {}:
        if not pattern.startswith("-:"):  # which only leaves modules unquantised
            raise _unsupported("dynamic", pattern)
    is_act_order = gptq.desc_act and not gptq.static_groups and gptq.group_size > 0
    layout, block = gptq.checkpoint_format or gptq.format, (1, max(gptq.group_size, 0))
    return [Scheme(layout, block, gptq.bits, gptq.sym, is_act_order)]


class _Awq(Struct):
    bits: Literal[4] = 4
    group_size: GroupSize = 128
    zero_point: bool = True
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"
    backend: str | None = None


def _awq(config: dict[str, Any]) -> list[Scheme]:
    awq = msgspec.convert(config, _Awq)
    if awq.backend == "llm-awq":
        raise _unsupported("backend", awq.backend)
    return [Scheme("awq", (1, max(awq.group_size, 0)), awq.bits, not awq.zero_point)]


class _Weights(Struct):
    num_bits: Bits = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[Side, Side] | None = None
    sub_block_structure: None = None
    actorder: Literal["weight", "static", "group", "dynamic"] | bool | None = None

    @property
    def block(self) -> Block:
        if self.strategy == "block" and self.block_structure:
            return self.block_structure
        if self.strategy == "channel" or self.group_size == -1:
            return ROW
        return (1, self.group_size) if self.group_size else TENSOR


class _Group(Struct):
    targets: tuple[str, ...] = ()
    weights: _Weights | None = None
    format: str | None = None


class _Sparsity(Struct):
    format: Literal["dense"] = "dense"


class _CompressedTensors(Struct):
    config_groups: dict[str, _Group] = {}
    format: str = "dense"
    sparsity_config: _Sparsity | None = None


# By format, type and bits.
COMPRESSED_LAYOUTS: dict[tuple[str, str, int], Layout] = {
    ("pack-quantized", "int", 2): "packed",
    ("pack-quantized", "int", 4): "packed",
    ("pack-quantized", "int", 8): "packed",
    ("int-quantized", "int", 8): "int8",
    ("naive-quantized", "int", 8): "int8",
    ("naive-quantized", "float", 8): "fp8",
    ("float-quantized", "float", 8): "fp8",
    ("mxfp8-quantized", "float", 8): "fp8",
    ("mxfp4-pack-quantized", "float", 4): "mxfp4",
    ("nvfp4-pack-quantized", "float", 4): "nvfp4",
}
MXFP4, NVFP4 = Scheme("mxfp4", (1, 32), 4), Scheme("nvfp4", (1, 16), 4)


def _compressed_tensors(config: dict[str, Any]) -> list[Scheme]:
    compressed, schemes = msgspec.convert(config, _CompressedTensors), []
    for group in compressed.config_groups.values():
        if not (weights := group.weights):
            continue
        format, bits, block = group.format or compressed.format, weights.num_bits, weights.block
        if not (layout := COMPRESSED_LAYOUTS.get((format, weights.type, bits))):
            raise _unsupported("format", format, f" for {weights.type}{bits} weights")
        if weights.type == "float" and not weights.symmetric:
            raise _unsupported("symmetric", False, " for float weights")
        usual = {each.layout: each.block for each in (MXFP4, NVFP4)}.get(layout, block)
        if block != usual or (weights.type == "int" and block[0] != 1):
            raise _unsupported("strategy", weights.strategy, f" in blocks of {block} for {format}")
        is_act_order = weights.actorder in ("group", "dynamic", True)
        schemes.append(Scheme(layout, block, bits, weights.symmetric, is_act_order, group.targets))
        schemes[-1].names("")  # compiles its patterns
    return schemes


MODELOPT_ALGORITHMS = {
    "FP8": Scheme("fp8", TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", ROW),
    "NVFP4": NVFP4,
    "W4A16_NVFP4": NVFP4,
}


def _modelopt(config: dict[str, Any]) -> list[Scheme]:
    layers = [config]
    if config.get("quant_algo") == "MIXED_PRECISION":
        by_module = msgspec.convert(config.get("quantized_layers"), dict[str, dict[str, Any]])
        layers = list(by_module.values())
    algorithms = sorted({str(layer.get("quant_algo")) for layer in layers})
    for algorithm in algorithms:
        if algorithm not in MODELOPT_ALGORITHMS:
            raise _unsupported("quant_algo", algorithm)
    return [MODELOPT_ALGORITHMS[each] for each in algorithms]


METHODS: dict[str, Callable[[dict[str, Any]], list[Scheme]]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda _: [Scheme("fp8", ROW)],
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda _: [MXFP4],
    "modelopt": _modelopt,
}
