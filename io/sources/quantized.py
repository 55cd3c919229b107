"""Joining the tensors of a checkpoint's quantised module into one matrix."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Kind

from spmd.errors import UserError
from spmd.io.sources import fp8
from spmd.io.sources.fp4 import Fp4, Scaled
from spmd.io.sources.integer_groups import Grouped, TransposedGrouped, WholeTensors
from spmd.io.sources.quantization_config import Layout, Scheme
from spmd.io.sources.stored import FLOAT_KINDS, Raw, Stored

FLOATS = tuple(kind.name for kind in FLOAT_KINDS)
# The scales of activations and of the KV cache, and what other tensors' shapes tell us already.
UNUSED = re.compile(
    r"(activation_scale|\.weight_shape|\.(input|output|q|k|v|prob)_(global_)?(scale|zero_point))$"
)
CODES = re.compile(r"(.*?)(\.qweight|_packed|_blocks)?", re.DOTALL)  # the matrix, and a suffix


class _Misfit(UserError):
    """A module is not stored by the scheme that was tried."""


class _Module:
    """A module's tensors, as one scheme takes them."""

    def __init__(self, stored: Mapping[str, Stored], name: str, whole: WholeTensors) -> None:
        self._stored, self.name, self.whole = stored, name, whole
        self.stem, self.suffix = _split(name)
        self.codes, self.used = stored[name], {name}

    def has(self, suffix: str) -> bool:
        return self.stem + suffix in self._stored

    def take(self, suffix: str, types: Collection[str], shape: tuple[int, ...]) -> Stored:
        if not (found := self._stored.get(name := self.stem + suffix)):
            raise _Misfit(f"{self.name} is {self.codes.type_name}, but there is no {name}")
        if found.type_name not in types or not found.has_shape(shape):
            wanted = f"{' or '.join(types)} {shape}"
            raise _Misfit(f"{name} is {found.type_name} {found.shape}, and should be {wanted}")
        self.used.add(name)
        return replace(found, shape=shape)

    def take_any(
        self, suffix: str, types: Collection[str], shape: tuple[int, ...]
    ) -> Stored | None:
        return self.take(suffix, types, shape) if self.has(suffix) else None

    def check(self, type_name: str, suffixes: Collection[str], dimensions: Collection[int]) -> None:
        codes = self.codes
        fits = codes.type_name == type_name and len(codes.shape) in dimensions and codes.size
        if not fits or self.suffix not in suffixes:
            kind = f"{codes.type_name} {codes.shape}"
            raise _Misfit(f"{self.name} is {kind}, which the quantization_config does not call for")


def join_quantized(stored: Mapping[str, Stored], schemes: list[Scheme]) -> dict[str, Stored]:
    """Puts each quantised matrix under the name that it would have unquantised."""
    found = {name: each for name, each in stored.items() if not (schemes and UNUSED.search(name))}
    whole, misfits = WholeTensors(), {}
    for name in [name for name, each in found.items() if isinstance(each, Raw)]:
        if not schemes:
            kind = stored[name].type_name
            raise UserError(f"{name:.100} is {kind}, but the config has no quantization_config")
        stem, suffix = _split(name)
        # A scheme that names the module comes first, and one that names others comes last.
        module_name, errors = stem.removesuffix(".weight"), []
        for scheme in sorted(schemes, key=lambda s: (not s.names(module_name), not _is_general(s))):
            module = _Module(stored, name, whole)
            try:
                matrix = JOINS[scheme.layout](module, scheme)
            except _Misfit as error:
                errors.append(error)
                continue
            for each in module.used:
                found.pop(each, None)
            found[f"{stem}.weight" if suffix == ".qweight" else stem] = matrix
            break
        else:  # unless it turns out to be another matrix's scales or zero points
            misfits[name] = errors[0]
    # The shortest name is that of the codes, whose message says the most.
    if left := [name for name in misfits if isinstance(found.get(name), Raw)]:
        raise misfits[min(left, key=lambda name: len(_split(name)[0]))]
    return found


def spare_biases(stored: Mapping[str, Stored]) -> set[str]:
    """AutoGPTQ gives every matrix a bias, of zeros if the model has none."""
    gptq = (name for name, each in stored.items() if isinstance(each, TransposedGrouped))
    return {name.removesuffix("weight") + "bias" for name in gptq}


def _split(name: str) -> tuple[str, str]:
    match = CODES.fullmatch(name)
    assert match
    return match[1], match[2] or ""


def _is_general(scheme: Scheme) -> bool:
    return "Linear" in scheme.targets


def _block(scheme: Scheme, rows: int, columns: int) -> tuple[int, int]:
    return scheme.block[0] or rows, scheme.block[1] or columns


def _grid(scheme: Scheme, rows: int, columns: int) -> tuple[int, int]:
    height, width = _block(scheme, rows, columns)
    return -(-rows // height), -(-columns // width)


def _fp8(module: _Module, scheme: Scheme) -> Stored:
    module.check(fp8.DTYPE, [""], (2, 3))
    codes, suffix = module.codes, "_scale" if module.has("_scale") else "_scale_inv"
    *stack, rows, columns = codes.shape
    grid = *stack, *_grid(scheme, rows, columns)
    scales = module.take(suffix, (*FLOATS, *fp8.EXPONENT_DTYPES), grid)  # `_inv` multiplies too
    block = _block(scheme, rows, columns)
    return fp8.ScaledFp8(codes.path, codes.offset, codes.kind, codes.shape, scales, block)


def _compressed_integers(module: _Module, scheme: Scheme) -> Stored:
    type_name, suffix, per_word = "I8", "", 1
    if scheme.layout == "packed":
        type_name, suffix, per_word = "I32", "_packed", 32 // scheme.bits
    module.check(type_name, [suffix], [2])
    codes = module.codes
    rows, columns = shape = codes.shape[0], codes.shape[1] * per_word
    _, groups = _grid(scheme, rows, columns)
    scales = module.take("_scale", FLOATS, (rows, groups))
    take = module.take_any if scheme.is_symmetric else module.take
    zero_points = take("_zero_point", [type_name], (-(-rows // per_word), groups))
    take = module.take if scheme.is_act_order else module.take_any
    parts = codes, scales, zero_points, take("_g_idx", ["I32"], (columns,))
    return Grouped(codes.path, codes.offset, codes.kind, shape, scheme, *parts, module.whole)


def _transposed_integers(module: _Module, scheme: Scheme) -> Stored:
    module.check("I32", [".qweight"], [2])
    codes, per_word = module.codes, 32 // scheme.bits
    columns, rows = codes.shape
    shape = (rows * per_word, columns) if scheme.layout == "awq" else (rows, columns * per_word)
    rows, groups = _grid(scheme, *shape)
    scales = module.take(".scales", FLOATS, (groups, rows))
    zero_points = module.take(".qzeros", ["I32"], (groups, -(-rows // per_word)))
    take = module.take if scheme.is_act_order else module.take_any
    parts = codes, scales, zero_points, take(".g_idx", ["I32"], shape[1:]), module.whole
    return TransposedGrouped(codes.path, codes.offset, codes.kind, shape, scheme, *parts)


def _fp4(module: _Module, scheme: Scheme, kind: Kind, scale_types: Collection[str]) -> Stored:
    module.check("U8", ["", "_packed", "_blocks"], (2, 3, 4))
    codes, suffix = module.codes, "_scale"
    if module.suffix == "_blocks" and len(codes.shape) > 2:  # transformers keeps blocks apart
        *leading, blocks, size = codes.shape
        codes, suffix = replace(codes, shape=(*leading, blocks * size)), "_scales"
    *leading, columns = shape = *codes.shape[:-1], 2 * codes.shape[-1]
    scales = module.take(suffix, scale_types, (*leading, columns // scheme.block[1]))
    if columns % (width := GGML_QUANT_SIZES[kind][0]):
        raise UserError(f"{module.name} has {columns} columns, which is no multiple of {width}")
    return Fp4(codes.path, codes.offset, kind, shape, codes, scales)


def _nvfp4(module: _Module, scheme: Scheme) -> Stored:
    matrix = _fp4(module, scheme, Kind.NVFP4, [fp8.DTYPE])
    divides = module.has("_global_scale")  # compressed-tensors' name; the other is ModelOpt's
    scales = module.take(
        "_global_scale" if divides else "_scale_2", FLOATS, (*matrix.shape[:-2], 1)
    )
    return Scaled.of(matrix, scales, divides)


JOINS: dict[Layout, Callable[[_Module, Scheme], Stored]] = {
    "fp8": _fp8,
    "int8": _compressed_integers,
    "packed": _compressed_integers,
    "gptq": _transposed_integers,
    "gptq_v2": _transposed_integers,
    "awq": _transposed_integers,
    "mxfp4": lambda module, scheme: _fp4(module, scheme, Kind.MXFP4, fp8.EXPONENT_DTYPES),
    "nvfp4": _nvfp4,
}
