"""Which weight format each matrix gets."""

import logging
from math import prod
from typing import NamedTuple

import numpy as np

from spmd.errors import UserError
from spmd.io.header import AS_STORED
from spmd.io.sources.exact import exact_format
from spmd.io.sources.source import Source
from spmd.kernels.formats import Floats, IntegerFormat
from spmd.models.spec import ModelSpec
from spmd.models.tensors import Sensitivity, Tensor, tensor_name

log = logging.getLogger(__name__)

# The default, by the number of weights: large models lose less to rounding, and need the room.
DEFAULTS = {7e9: "q4", 3e9: "q5", 1e9: "q6", 0: "q8_0"}
MIXES = {"q2": 2, "q3": 3, "q4": 4, "q5": 5, "q6": 6}
BY_BITS = {2: "q2_t", 3: "q3_t", 4: "q4_s", 5: "q5_s", 6: "q6_s", 7: "q6_s", 8: "q8_0"}
CONVERTED = "q6_s"  # for quantised weights that we cannot keep as they are


class Choice(NamedTuple):
    """The fields of a `Header` that say how its matrices are stored."""

    quant: str
    formats: dict[str, str]
    rounded: dict[str, str]


def count_weights(spec: ModelSpec) -> int:
    return sum(tensor.stacked * prod(tensor.source_shape) for tensor in spec.tensors())


def default_quant(spec: ModelSpec) -> str:
    return next(quant for least, quant in DEFAULTS.items() if count_weights(spec) >= least)


def formats_for(spec: ModelSpec, quant: str) -> dict[str, str]:
    return {t.name: _format(quant, t) for t in spec.tensors() if t.columns}


def with_tables(formats: dict[str, str]) -> dict[str, str]:
    """A calibrated mix has a table for its 4-bit matrices too, which takes the same bytes."""
    return {name: "q4_t" if each == "q4_s" else each for name, each in formats.items()}


def choose_formats(source: Source, quant: str | None, is_calibrated: bool = False) -> Choice:
    """Quantised matrices keep their values where a format holds them."""
    quant = quant or (default_quant(source.spec) if is_calibrated else None)
    matrices = {tensor.name: tensor for tensor in source.spec.tensors() if tensor.columns}
    types = {name: _quantized_type(source, name) for name in matrices}
    kept = {name: _kept_format(source, tensor) for name, tensor in matrices.items()}
    if source.is_converted:
        is_mix = bool(quant) and not any(types.values())
        if quant and not is_mix:
            name, quant = source.path.name, None
            log.info("%s is quantised already, and keeps its bits: --quant is unused.", name)
    else:  # FP8 has no format, and is as good a source for a mix as BF16
        is_mix = {*types.values()} <= {None, "FP8"}

    formats, rounded = {}, {}
    quant = quant or (default_quant(source.spec) if is_mix else None)
    for name, tensor in matrices.items():
        stored, format = source.tensors[name][0].stored, kept[name]
        if tensor.sensitivity is Sensitivity.UNQUANTIZED and not source.is_converted:
            formats[name] = "f32"
        elif format and (types[name] or not quant):
            formats[name] = format
        else:
            formats[name] = _format(quant, tensor) if quant else _nearest_format(source, name)
            if types[name] or not quant:
                rounded[name] = types[name] or stored.type_name
    if rounded:
        sources = ", ".join(sorted({*rounded.values()}))
        targets = ", ".join(sorted({formats[name] for name in rounded}))
        log.info("Converting %s weights to %s, which rounds them again.", sources, targets)
    if quant:
        is_partly = any(types[name] and kept[name] for name in matrices)
        return Choice(f"{quant} and {AS_STORED}" if is_partly else quant, formats, rounded)
    return Choice(f"partly {AS_STORED}" if rounded else AS_STORED, formats, rounded)


def check_calibration(name: str, choice: Choice, is_calibrated: bool) -> None:
    can_calibrate = choice.quant in (*MIXES, "q4_0", "q8_0")
    if is_calibrated and not can_calibrate:
        raise UserError(
            f"{name} would be {choice.quant}, which leaves nothing to calibrate; "
            "give an unquantised model, and a --quant such as q4"
        )
    if not is_calibrated and "q2_t" in choice.formats.values():
        fix = "add --calibrate TEXT or --imatrix FILE"
        if not can_calibrate:
            fix = f"{name} is quantised already, so give --quant q3 or more"
        raise UserError(f"q2 is too poor without calibration; {fix}")


def _quantized_type(source: Source, name: str) -> str | None:
    types = (each.stored.type_name for each in source.tensors[name] if each.stored.is_quantized)
    return next(types, None)


def _nearest_format(source: Source, name: str) -> str:
    """For a matrix that cannot be kept: enough bits that little more is lost."""
    stored = [each.stored for each in source.tensors[name]]
    if not any(each.is_quantized for each in stored):
        return stored[0].kind.name.lower()
    return "q8_0" if max(each.bits for each in stored) >= 8 else CONVERTED


def _kept_format(source: Source, tensor: Tensor) -> str | None:
    """The format into whose tiles a matrix's values can move as they are."""
    assert tensor.columns
    format, *others = {exact_format(each) for each in source.tensors[tensor.name]}
    is_padded = tensor.columns.length != tensor.columns.source_length
    splits_blocks = isinstance(format, IntegerFormat) and is_padded
    return format.name if format and not others and not splits_blocks else None


def _format(quant: str, tensor: Tensor) -> str:
    if tensor.sensitivity is Sensitivity.UNQUANTIZED:
        return "f32"
    return BY_BITS[min(MIXES[quant] + tensor.sensitivity, 8)] if quant in MIXES else quant


def column_importance(source: Source, tensor: Tensor) -> Floats | None:
    """Estimates the mean square of each of a matrix's inputs, from the norm that comes before."""
    if not (norm := tensor.input_norm) or tensor.source_shape[1] != source.spec.hidden:
        return None
    (weights,) = source.tensors[tensor_name(norm, tensor.layer)]
    squares = np.square(weights.read(range(source.spec.hidden)).clip(-1e4, 1e4))
    # A channel that the norm damps is often huge before it, so every column keeps some weight.
    importance: Floats = 1 + squares / (np.median(squares) + np.float32(1e-12))
    return importance
