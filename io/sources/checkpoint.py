"""A Hugging Face checkpoint folder: config.json, safetensors files and a tokenizer."""

from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (lets safetensors return bf16 to NumPy)
import numpy as np
from safetensors import SafetensorError, safe_open

from spmd.io.errors import UserError, reading
from spmd.io.families import FAMILIES, spec_from_config
from spmd.io.sources.text_files import read_json, read_text_spec, read_tokenizer
from spmd.io.spec import ModelSpec
from spmd.io.tensors import Tensor, inventory
from spmd.kernels.formats import Floats

INDEX = "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.spec = read_spec(folder)
        self.tokenizer_json = read_tokenizer(folder)
        self.text = read_text_spec(folder, self.tokenizer_json)
        self._files: dict[str, Any] = {}
        for name in weight_files(folder):
            with reading(folder / name, "safetensors file", SafetensorError):
                file: Any = safe_open(folder / name, "numpy")
            self._files |= dict.fromkeys(file.keys(), file)
        self._check_tensors()

    def read(self, tensor: Tensor, rows: slice) -> Floats:
        return np.asarray(self._stored(tensor)[rows], np.float32)

    def _name(self, tensor: Tensor) -> str:
        return FAMILIES[self.spec.family].tensors[tensor.role].format(tensor.layer)

    def _stored(self, tensor: Tensor) -> Any:
        name = self._name(tensor)
        if name not in self._files:
            raise UserError(f"{self.path} has no tensor {name}, which its config.json calls for")
        return self._files[name].get_slice(name)

    def _check_tensors(self) -> None:
        tensors = inventory(self.spec)
        for tensor in tensors:
            stored, where = self._stored(tensor), f"{self.path}: {self._name(tensor)}"
            if (shape := tuple(stored.get_shape())) != tensor.source_shape:
                raise UserError(f"{where} is {shape}, but config.json says {tensor.source_shape}")
            if stored.get_dtype() not in ("F32", "F16", "BF16"):
                raise UserError(f"{where} is {stored.get_dtype()}; use an f32, f16 or bf16 model")
        # A tensor that we would skip means arithmetic that we would skip.
        for name in sorted(self._files.keys() - map(self._name, tensors)):
            if not name.endswith(("rotary_emb.inv_freq", "lm_head.weight")):
                raise UserError(f"{self.path}: {name} has no place in a {self.spec.family} model")


def read_spec(folder: Path) -> ModelSpec:
    path = folder / "config.json"
    config = read_json(path)
    with reading(path, "model config"):
        try:
            return spec_from_config(config)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None


def weight_files(folder: Path) -> list[str]:
    if not (folder / INDEX).exists():
        return ["model.safetensors"]
    with reading(folder / INDEX, "index", KeyError, AttributeError, TypeError):
        return sorted(
            {Path(name).name for name in read_json(folder / INDEX)["weight_map"].values()}
        )
