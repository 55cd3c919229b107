"""What a user can choose. Light to import, since `--help` is built from these."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter
from cyclopts.validators import Number

from spmd.planning.wishes import ClusterSettings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
Quant = Literal["q4", "q5", "q6", "q4_0", "q8_0", "f16", "bf16"]
Count = Annotated[int | None, Parameter(validator=Number(gte=1))]


@Parameter(name="*", group="Model")
@dataclass(frozen=True, kw_only=True)
class RepackSettings:
    quant: Quant | None = None
    """The weight format. Default: by the model's size; a .gguf or .m file keeps its own."""
    tokenizer: str | None = None
    """A .t file, tokenizer.json or hub id, in place of the source's own."""
    rope_theta: Annotated[float | None, Parameter(validator=Number(gt=1, lt=1e15))] = None
    """The rope base, for a file that lacks it."""


@Parameter(name="*", group="Each rank")
@dataclass(frozen=True, kw_only=True)
class RankSettings:
    threads: Annotated[int | None, Parameter(validator=Number(gte=1, lte=1024))] = None
    """Default: this host's usable cores, shared among its ranks."""
    kernels: Literal["avx512-vnni", "avx2", "portable"] | None = None
    """The instruction set. Default: the fastest that the processor has."""


@Parameter(name="*", group="Model")
@dataclass(frozen=True, kw_only=True)
class ModelSettings(RepackSettings):
    model: Annotated[str, Parameter(env_var="SPMD_MODEL")] = DEFAULT_MODEL
    """A .h5 file; or a hub id, checkpoint folder, .gguf or .m, repacked once into $SPMD_CACHE."""
    context: Count = None
    """Tokens per sequence. Default: the model's, cut to what memory holds."""
    trace: Path | None = None
    """Write every rank's ops and waits to this file, for Perfetto."""
    rank: RankSettings = RankSettings()
    cluster: ClusterSettings = ClusterSettings()


@Parameter(name="*", group="Sampling")
@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    max_tokens: Count = None
    """The longest answer. Default: until the model stops or the context is full."""
    ignore_eos: bool = False
    """Go on past the model's stop tokens."""
    stop: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True, json_list=False)] = ()
    """End the answer before this text. May be repeated."""
    temperature: Annotated[float | None, Parameter(validator=Number(gte=0, lte=1000))] = None
    """0 is greedy. Default: the model's, or 0.7."""
    top_k: Annotated[int | None, Parameter(validator=Number(gte=0))] = None
    """Keep the K likeliest tokens; 0 keeps all. Default: the model's."""
    top_p: Annotated[float | None, Parameter(validator=Number(gt=0, lte=1))] = None
    """Keep the likeliest tokens that add up to this probability. Default: the model's."""
    min_p: Annotated[float | None, Parameter(validator=Number(gte=0, lte=1))] = None
    """Drop tokens less likely than this fraction of the likeliest. Default: the model's."""
    seed: int | None = None
    """The same seed gives the same answer. Default: a new one each time."""
