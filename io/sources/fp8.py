"""Checkpoints in 8-bit floats (E4M3), with a scale for each block of a matrix."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from gguf import GGMLQuantizationType as Kind
from msgspec import Meta, Struct

from spmd.errors import UserError
from spmd.io.sources.stored import Stored
from spmd.kernels.formats import Floats
from spmd.models.selections import Indexes

DTYPE, KIND = "F8_E4M3", Kind.I8  # GGUF has no such type, but one of the same size
SCALES = "_scale_inv"  # follows the name of their matrix; despite it, they multiply
Side = Annotated[int, Meta(ge=1, le=1 << 21)]


class Fp8Config(Struct):
    """A `quantization_config`. Which modules it converts shows in the tensors' own types."""

    weight_block_size: tuple[Side, Side] | None = (128, 128)  # None for one block to a matrix
    fmt: Literal["e4m3"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"


def read_quantization(raw: Any) -> Fp8Config | None:
    if raw is None:
        return None
    if (method := msgspec.convert(raw, dict[str, Any]).get("quant_method")) != "fp8":
        raise UserError(
            f"a quantization_config (method {method!r:.30}) is not supported; "
            "use the model's BF16 or FP8 checkpoint, or a GGUF file"
        )
    return msgspec.convert(raw, Fp8Config)


def _every_value() -> Floats:
    exponents, fractions = np.divmod(np.arange(128), 8)
    sizes = (np.minimum(exponents, 1) + fractions / 8) * 2.0 ** (np.maximum(exponents, 1) - 7)
    sizes[-1] = np.nan  # it has no infinity
    return np.concatenate([sizes, -sizes]).astype(np.float32)


VALUES = _every_value()


@dataclass(frozen=True)
class ScaledFp8(Stored):
    """A matrix, or a stack of them. The blocks at a matrix's edges may be partial."""

    scales: Stored  # [..., rows of blocks, columns of blocks]
    block: tuple[int, int]

    def read(self, rows: Indexes) -> Floats:
        matrices, within = np.divmod(rows, self.shape[-2])
        scales = self.scales.read(matrices * self.scales.shape[-2] + within // self.block[0])
        values: Floats = VALUES[self.read_bytes(rows)]
        with np.errstate(over="ignore", invalid="ignore"):  # repacking refuses what is not finite
            values *= scales.repeat(min(self.block[1], self.shape[-1]), 1)[:, : self.shape[-1]]
        return values


def with_scales(stored: Mapping[str, Stored], config: Fp8Config | None) -> dict[str, Stored]:
    """Joins each 8-bit matrix with its scales. Activations' scales are of no use to us."""
    found = {k: v for k, v in stored.items() if not (config and k.endswith("activation_scale"))}
    for name in [name for name, each in found.items() if each.kind == KIND]:
        if not config:
            raise UserError(f"{name} is {DTYPE}, but the config has no quantization_config")
        weights, scales = stored[name], found.pop(name + SCALES, None)
        if not scales or scales.kind == KIND or len(weights.shape) < 2 or not weights.size:
            raise UserError(f"{name} is {DTYPE}, but is not a matrix with a {name}{SCALES}")
        *stack, rows, columns = weights.shape
        block = config.weight_block_size or (rows, columns)
        grid = *stack, -(-rows // block[0]), -(-columns // block[1])
        if not scales.has_shape(grid):
            raise UserError(f"{name}{SCALES} is {scales.shape}, but blocks of {block} need {grid}")
        scales = Stored(scales.path, scales.offset, scales.kind, grid)
        found[name] = ScaledFp8(weights.path, weights.offset, KIND, weights.shape, scales, block)
    return found
