"""Moving a source's matrix into our tiles with its values as they are."""

from gguf import GGMLQuantizationType as Kind

from spmd.io.sources import blocks
from spmd.io.sources.fp4 import Scaled
from spmd.io.sources.integer_groups import Grouped
from spmd.io.sources.stored import Selected
from spmd.kernels.formats import Codes, IntegerFormat, WeightFormat


def exact_format(selected: Selected) -> WeightFormat | None:
    """The format that holds a matrix's values as they are stored, if there is one."""
    stored = selected.stored
    if selected.convert or selected.update or selected.heads is not None:
        return None
    if isinstance(stored, Grouped):
        return stored.exact_format() if selected.columns is None else None
    if isinstance(stored, Scaled) and stored.kind != Kind.NVFP4:  # only its super-scale is an f32
        return None
    return blocks.exact_format(selected)


def read_codes(selected: Selected, rows: range, format: IntegerFormat) -> Codes:
    """`format` is the matrix's `exact_format`."""
    stored = selected.stored
    if isinstance(stored, Grouped):
        return stored.read_codes(selected.stored_rows(rows), format)
    codes = blocks.read_codes(selected, rows, format)
    if isinstance(stored, Scaled):
        assert codes.supers is not None
        scales = stored.row_scales(selected.stored_rows(rows))
        return codes._replace(supers=codes.supers * scales[:, None])
    return codes
