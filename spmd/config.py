"""What a user can choose. Light to import, since `--help` is built from these."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast, get_type_hints

from cyclopts import Parameter, Token
from cyclopts.validators import Number

from spmd.errors import UserError
from spmd.parallel.config import ParallelConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
BATCH, MAX_BATCH = 32, 128  # sequences at once
MAX_STOPS = 64
MAX_STOP_TOKENS = 1024
S = TypeVar("S")
Penalty = Annotated[float, Parameter(validator=Number(gte=-2, lte=2))]
Quant = Literal["q4", "q5", "q6", "q4_0", "q8_0", "f16", "bf16"]
Kernels = Literal["avx512-vnni", "avx-vnni", "avx2", "neon-i8mm", "neon-dot", "neon", "portable"]
Count = Annotated[int | None, Parameter(validator=Number(gte=1))]


def _biases(_: object, tokens: Sequence[Token]) -> dict[int, float]:
    return {int(id): float(bias) for id, bias in dict(json.loads(tokens[-1].value)).items()}


Biases = Annotated[dict[int, float], Parameter(converter=_biases, accepts_keys=False, n_tokens=1)]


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
    device: str = "auto"
    """auto (a GPU where it measures faster), cpu, opencl or opencl:N; or one for each rank."""
    threads: Annotated[int | None, Parameter(validator=Number(gte=1, lte=1024))] = None
    """Default: this host's usable cores, shared among its ranks."""
    kernels: Kernels | None = None
    """The instruction set. Default: the fastest that the processor has."""
    timeout: Annotated[
        float, Parameter(env_var="SPMD_TIMEOUT", validator=Number(gte=1, lte=1e6))
    ] = 30
    """Seconds of silence after which a rank counts as lost. A busy rank is not silent."""

    def device_of(self, rank: int, ranks: int) -> str:
        names = self.device.lower().replace(",", " ").split()
        if not names or not all(re.fullmatch(r"auto|cpu|opencl(:\d{1,4})?", n) for n in names):
            raise UserError(f"--device {self.device} is not auto, cpu, opencl or opencl:N")
        if len(names) not in (1, ranks):
            raise UserError(f"--device has {len(names)} names, and there are {ranks} ranks")
        return names[rank % len(names)]


@Parameter(name="*", group="Model")
@dataclass(frozen=True, kw_only=True)
class ModelSettings(RepackSettings):
    model: Annotated[str, Parameter(env_var="SPMD_MODEL")] = DEFAULT_MODEL
    """A .h5 file; or a hub id, checkpoint folder, .gguf or .m, repacked once into $SPMD_CACHE."""
    context: Count = None
    """Tokens per sequence. Default: the model's, cut to what memory holds."""
    cache_tokens: Count = None
    """The KV cache that all sequences share. Default: the context, or more for many at once."""
    cache_type: Literal["f16", "q8"] = "f16"
    """q8 halves the KV cache, and is faster at long contexts, for a little accuracy."""
    max_step_tokens: Annotated[int | None, Parameter(validator=Number(gte=1))] = None
    """The most rows in a step, up to 256. Default: as many as keep streams flowing."""
    draft: str = "auto"
    """How tokens are guessed ahead: auto or ngram (from the context), none, or a small model."""
    trace: Path | None = None
    """Write every rank's ops and waits to this file, for Perfetto."""
    rank: RankSettings = RankSettings()
    cluster: ParallelConfig = ParallelConfig()

    @property
    def demands(self) -> dict[str, Any]:
        """The fields of a `Workload` that these flags settle."""
        tokens = {"context": self.context, "cache_tokens": self.cache_tokens}
        return tokens | {"quantises_cache": self.cache_type == "q8"}

    @property
    def has_draft_model(self) -> bool:
        return self.draft.lower() not in ("auto", "ngram", "none")


@Parameter(name="*", group="Sampling")
@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    max_tokens: Count = None
    """The longest answer. Default: until the model stops or the context is full."""
    ignore_eos: bool = False
    """Go on past the model's stop tokens."""
    stop: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True, json_list=False)] = ()
    """End the answer before this text. May be repeated."""
    stop_token_ids: tuple[int, ...] = ()
    """End the answer at this token, as at the model's own stop tokens. May be repeated."""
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
    presence_penalty: Penalty = 0.0
    """Taken from the logit of each token that the answer has already."""
    frequency_penalty: Penalty = 0.0
    """The same, for each time that the answer has it."""
    repetition_penalty: Annotated[float | None, Parameter(validator=Number(gte=0.01, lte=100))] = (
        None
    )
    """Divides the logit of each token in the prompt or the answer. Default: the model's."""
    logit_bias: Biases = field(default_factory=dict)
    """Added to tokens' logits: a JSON object from token ids to numbers from -100 to 100."""
    logprobs: Annotated[int | None, Parameter(validator=Number(gte=0, lte=20))] = None
    """Report each token's log-probability, and so many of the likeliest in its place."""

    def check(self) -> None:
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise UserError("each logit_bias must be from -100 to 100")
        if len(self.stop) > MAX_STOPS or any(len(stop) > 1000 for stop in self.stop):
            raise UserError(f"there may be {MAX_STOPS} stop strings, of 1000 characters each")
        if len(self.stop_token_ids) > MAX_STOP_TOKENS:
            raise UserError(f"there may be {MAX_STOP_TOKENS} stop_token_ids")


def changed(settings: S, changes: Mapping[str, Any]) -> S:
    """A dataclass with some fields replaced, each held to its type and to its flag's range."""
    import msgspec  # slow to import

    kinds, checked = _field_types(cast(Any, type(settings))), {}
    for name, value in changes.items():
        if name not in kinds:
            raise UserError(f"there is no option {name!r:.60}")
        if value is None:
            continue
        try:
            plain = msgspec.to_builtins(value, str_keys=True, enc_hook=os.fspath)
            checked[name] = msgspec.convert(plain, kinds[name], str_keys=True, dec_hook=_path)
            for flag in getattr(kinds[name], "__metadata__", ()):
                for validator in flag.validator:
                    validator(kinds[name], checked[name])
        except (msgspec.ValidationError, ValueError, TypeError, RecursionError) as error:
            raise UserError(f"{name}: {error}") from None
    return replace(settings, **checked)  # type: ignore[type-var]


@cache
def _field_types(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def _path(_: type, text: str) -> Path:
    return Path(text)
