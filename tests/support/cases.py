"""Tiny models whose tensors transformers names. This imports nothing of spmd, and no torch.

To add a family, write a module in `support/families` with a dict `CASES`:

    CONFIG = SMALL | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
    CASES = {
        "mine": Case(
            CONFIG,
            has_gguf=True,
            weights={r"down_proj": times(1e3)},
            without={
                "the window": Change(config={"sliding_window": 512}),
                "the norm's weights": Change(weights={r"q_norm": np.ones_like}),
            },
        ),
        "mine-wrapped": Case({"model_type": "outer", "text_config": CONFIG, "vision_config": ...}),
        "mine-fp8": Case(CONFIG, quantization=matrices(r"_proj", quantized.fp8_blocks())),
    }

Then record its tensors, its logits and its GGUF, in a Python that has torch and transformers:

    PYTHONPATH=tests python -P tests/golden/make.py mine mine-wrapped mine-fp8

`tests/models/test_families.py` runs every case, or those that the pattern in $CASES finds.
"""

import importlib
import json
import os
import pkgutil
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from support import families, tiny

GOLDEN = Path(__file__).parents[1] / "golden"
# Small, since a GGUF of it is committed.
SMALL = {key: value for key, value in tiny.BASE.items() if key != "model_type"}
SMALL |= {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}


class Quantization(NamedTuple):
    config: dict  # the `quantization_config`
    # (rng, name, shape) gives ({stored name: array}, the values), or None to leave a tensor alone.
    store: Callable


class Change(NamedTuple):
    """A mistake, which the logits must show."""

    config: dict = {}  # noqa: RUF012 - fields of the text model's config
    weights: dict = {}  # noqa: RUF012 - as in `Case`


@dataclass(frozen=True)
class Case:
    config: dict  # config.json. With "dtype": "bfloat16" the checkpoint is sharded.
    # For each pattern, a function of the seeded values of the tensors whose names it finds.
    # Where it gives None, the tensor is left out.
    weights: dict[str, Callable] = field(default_factory=dict)
    without: dict[str, Change] = field(default_factory=dict)  # by the feature that it leaves out
    quantization: Quantization | None = None
    # Makes the published {name: array} from what transformers saves, after any quantization.
    publish: Callable[[dict], dict] = dict
    has_gguf: bool = False
    can_calibrate: bool = True
    converter_flags: tuple[str, ...] = ()

    def changed(self, change):
        config = self.config | change.config
        if text := self.config.get("text_config"):
            config = self.config | {"text_config": text | change.config}
        later = {f"(?:{pattern})": each for pattern, each in change.weights.items()}
        return replace(self, config=config, weights=self.weights | later)


def times(factor):
    return lambda values: values * factor


def matrices(pattern, method):
    """Stores the matrices whose names `pattern` finds by a method of `quantized.py`."""
    config, module = method

    def store(rng, name, shape):
        if len(shape) != 2 or not re.search(pattern, name):
            return None
        parts, values = module(rng, shape)
        return {f"{name.removesuffix('.weight')}.{k}": v for k, v in parts.items()}, values

    return Quantization(config, store)


def with_mtp(tensors):
    """For `Case.publish`: adds DeepSeek's multi-token head, which is like the last layer."""
    last = max(int(found[1]) for key in tensors if (found := re.match(r"model.layers.(\d+)", key)))
    like, head = f"model.layers.{last}.", f"model.layers.{last + 1}."
    embedding = tensors["model.embed_tokens.weight"]
    hidden = embedding.shape[1]
    own = {
        key.removeprefix(like): np.flip(values, -1)  # other values, in the same format
        for key, values in tensors.items()
        if key.startswith(like)
    }
    norms = (f"{name}.weight" for name in ("enorm", "hnorm", "shared_head.norm"))
    drawn = {name: draw(name, [hidden], 1.0) for name in norms}
    drawn["eh_proj.weight"] = draw("eh_proj", [hidden, 2 * hidden])
    own |= {name: rounded(values).astype(embedding.dtype) for name, values in drawn.items()}
    own |= {"embed_tokens.weight": embedding, "shared_head.head.weight": tensors["lm_head.weight"]}
    return tensors | {head + name: values for name, values in own.items()}


@cache
def all_cases():
    names = (each.name for each in pkgutil.iter_modules(families.__path__))
    modules = [importlib.import_module(f"{families.__name__}.{name}") for name in names]
    return {name: case for module in modules for name, case in module.CASES.items()}


def chosen_cases():
    pattern = os.environ.get("CASES", "")
    return {name: case for name, case in all_cases().items() if re.search(pattern, name)}


def draw(name, shape, center=None):
    """A matrix keeps its input's size. Any other tensor varies around its `center`."""
    noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    return np.asarray(noise * shape[-1] ** -0.5 if center is None else center + noise / 4)


def weights(name, case=None):
    """The seeded tensors under transformers' names, exact in bf16 and, if in its range, in f16."""
    case, recorded = case or all_cases()[name], json.loads((GOLDEN / f"{name}.json").read_text())
    found = {key: draw(key, *each) for key, each in recorded.items()}
    for pattern, change in case.weights.items():
        keys = [key for key in found if re.search(pattern, key)]
        assert keys, f"{name} has no tensor like {pattern}"
        found |= {key: change(found[key]) for key in keys}
    return {key: rounded(values) for key, values in found.items() if values is not None}


def rounded(values):
    values = np.asarray(values)
    coarse = np.where(abs(values) < 2**-14, np.round(values * 2**24) / 2**24, values)
    return coarse.astype(ml_dtypes.bfloat16).astype(np.float32)


def write(folder, name, case=None, is_plain=False):
    """The checkpoint as published. A plain one has the same values, as transformers saves them."""
    case = case or all_cases()[name]
    config, tensors, stored = case.config, weights(name, case), {}
    for key, values in tensors.items():
        rng = np.random.default_rng(zlib.crc32(key.encode()))
        packed = case.quantization and case.quantization.store(rng, key, values.shape)
        if packed and not is_plain:
            stored |= packed[0]
        else:
            values = packed[1] if packed else values
            stored[key] = values.astype("float32" if is_plain else config.get("dtype", "float32"))
    if case.quantization and not is_plain:
        config = config | {"quantization_config": case.quantization.config}
    stored = stored if is_plain else case.publish(stored)
    stored = {key: np.array(values, order="C") for key, values in stored.items()}
    return tiny.write_checkpoint(folder, {"dtype": "float32"} | config, stored)


def errors(logits, name):
    """At each position whose logits are golden, the worst."""
    return np.abs(logits[tiny.KEPT] - np.load(GOLDEN / f"{name}.npy")).max(-1)
