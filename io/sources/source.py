"""What repacking needs from a model, in any format."""

from pathlib import Path
from typing import Protocol

from spmd.io.spec import ModelSpec, TextSpec
from spmd.io.tensors import Tensor
from spmd.kernels.formats import Floats


class Source(Protocol):
    path: Path
    spec: ModelSpec
    text: TextSpec
    tokenizer_json: str

    def read(self, tensor: Tensor, rows: slice) -> Floats:
        """Some rows of a tensor, unpadded. Several threads call this at once."""
