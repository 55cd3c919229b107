"""Which weight format each matrix gets."""

import logging
from math import prod

import numpy as np

from spmd.io.sources.blocks import exact_format
from spmd.io.sources.source import Source
from spmd.kernels.formats import Floats, IntegerFormat
from spmd.models.spec import ModelSpec
from spmd.models.tensors import Sensitivity, Tensor, tensor_name

log = logging.getLogger(__name__)

# The default, by the number of weights: large models lose less to rounding, and need the room.
DEFAULTS = {7e9: "q4", 3e9: "q5", 1e9: "q6", 0: "q8_0"}
MIXES = {"q4": 4, "q5": 5, "q6": 6}
BY_BITS = {4: "q4_s", 5: "q5_s", 6: "q6_s", 7: "q6_s", 8: "q8_0"}
CONVERTED = "q6_s"  # for quantised weights that we cannot keep as they are


def count_weights(spec: ModelSpec) -> int:
    return sum(tensor.stacked * prod(tensor.source_shape) for tensor in spec.tensors())


def default_quant(spec: ModelSpec) -> str:
    return next(quant for least, quant in DEFAULTS.items() if count_weights(spec) >= least)


def formats_for(spec: ModelSpec, quant: str) -> dict[str, str]:
    return {t.name: _format(quant, t) for t in spec.tensors() if t.columns}


def choose_formats(source: Source, quant: str | None) -> tuple[str, dict[str, str]]:
    """Returns the name of the quant, and the weight format of each matrix."""
    matrices = [tensor for tensor in source.spec.tensors() if tensor.columns]
    kinds = {
        tensor.name: source.tensors[tensor.name][0].stored.kind.name.lower() for tensor in matrices
    }
    if not source.is_converted or (quant and {*kinds.values()} <= {"f32", "f16", "bf16"}):
        quant = quant or default_quant(source.spec)
        return quant, formats_for(source.spec, quant)

    if quant:
        log.info(
            "%s is quantised already, and keeps its bits: --quant is unused.", source.path.name
        )
    kept = {tensor.name: _kept_format(source, tensor) for tensor in matrices}
    if changed := sorted({kinds[name].upper() for name in kinds if not kept[name]}):
        log.info(
            "Converting %s weights to %s, which rounds them again.", ", ".join(changed), CONVERTED
        )
    return "as stored", {name: format or CONVERTED for name, format in kept.items()}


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
    if not (norm := tensor.input_norm):
        return None
    (weights,) = source.tensors[tensor_name(norm, tensor.layer)]
    squares = np.square(weights.read(range(source.spec.hidden)).clip(-1e4, 1e4))
    # A channel that the norm damps is often huge before it, so every column keeps some weight.
    importance: Floats = 1 + squares / (np.median(squares) + np.float32(1e-12))
    return importance
