"""Choosing among the GGUF files of a repository, as llama.cpp's `-hf` does."""

import re
from collections.abc import Iterable
from pathlib import Path

from spmd.errors import UserError
from spmd.io.sources.hub_names import HubName
from spmd.io.sources.paths import gguf_parts

DEFAULT_QUANTS = "Q4_K_M", "Q8_0"
COMPANIONS = "mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-"  # are no whole models
QUANT = r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|(?:MX|NV)FP4)\w*"


def choose_gguf(name: HubName, files: Iterable[str]) -> str:
    """Returns the model's file, or its first part. It never guesses among several."""
    every = sorted(file for file in files if file.lower().endswith(".gguf"))
    if name.path in every:
        return name.path
    firsts = sorted({str(gguf_parts(Path(file))[0]) for file in every})
    models = [f for f in firsts if not any(word in Path(f).name for word in COMPANIONS)] or firsts
    if not models:
        raise UserError(f"{name.repo} has no GGUF file; name the repository alone, and use --quant")
    within = [file for file in models if not name.path or file.startswith(f"{name.path}/")]
    quants = [name.quant] if name.quant else DEFAULT_QUANTS
    matches = next(filter(None, (_with_quant(within, quant) for quant in quants)), [])
    if len(found := matches or ([] if name.quant else within)) == 1:
        return found[0]
    if matches:
        raise UserError(f"{name} could be {_listed(found)}; name one as {name.repo}/FILE")
    problem = "has several models" if found else f"has no {name.quant or name.path}"
    raise UserError(
        f"{name.repo} {problem}; name one as {name.repo}:QUANT, "
        f"from {_listed(_quant_of(file) for file in models)}"
    )


def _with_quant(files: list[str], quant: str) -> list[str]:
    """The quant is a whole word of the path: F16 is not BF16, and Q2_K is not Q2_K_L."""
    word = re.compile(rf"(^|[-./_]){re.escape(quant)}([-./]|$)", re.IGNORECASE)
    found = [file for file in files if word.search(file)]
    # Q4_K_XL finds UD-Q4_K_XL, but only if there is no plain one.
    return [file for file in found if _quant_of(file) == quant] or found


def _quant_of(file: str) -> str:
    found = re.findall(QUANT, file, re.IGNORECASE)
    return found[-1].upper() if found else Path(file).name


def _listed(names: Iterable[str]) -> str:
    return ", ".join(sorted(set(names)))
