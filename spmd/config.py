"""The settings behind the flags. It is quick to import, since `--help` is built from it."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal, cast, get_type_hints

from cyclopts import Parameter, Token
from cyclopts.validators import Number

from spmd.errors import UserError
from spmd.parallel.config import ParallelConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_BATCH, MAX_BATCH = 32, 128  # sequences at once
DRAFT_WORDS = ("auto", "ngram", "mtp", "none")  # any other --draft names a model
MAX_STOPS = 64
MAX_STOP_TOKENS = 1024
Penalty = Annotated[float, Parameter(validator=Number(gte=-2, lte=2))]
Quant = Literal["q2", "q3", "q4", "q5", "q6", "q4_0", "q8_0", "f16", "bf16"]
Kernels = Literal["avx512-vnni", "avx-vnni", "avx2", "neon-i8mm", "neon-dot", "neon", "portable"]
Count = Annotated[int | None, Parameter(validator=Number(gte=1))]


def _biases(_: object, tokens: Sequence[Token]) -> dict[int, float]:
    return {int(id): float(bias) for id, bias in dict(json.loads(tokens[-1].value)).items()}


Biases = Annotated[dict[int, float], Parameter(converter=_biases, accepts_keys=False, n_tokens=1)]


@Parameter(name="*", group="Model")
@dataclass(frozen=True, kw_only=True)
class RepackSettings:
    quant: Quant | None = None
    """The weight format. Default: chosen by the model's size; a quantised source keeps its own."""
    calibrate: Path | None = None
    """Quantise so as to lose least on text like this file's. q2 needs it, or --imatrix."""
    imatrix: Path | None = None
    """Quantise with llama.cpp's importance matrix. It is quicker than --calibrate, and worse."""
    tokenizer: str | None = None
    """Use this tokenizer in place of the model's: a .t file, a tokenizer.json or a hub id."""
    rope_theta: Annotated[float | None, Parameter(validator=Number(gt=1, lt=1e15))] = None
    """The RoPE base frequency, for a model file that does not give it."""
    lora: str | None = None
    """Merge this PEFT LoRA adapter into the model: a folder or a hub id."""


@Parameter(name="*", group="Each rank")
@dataclass(frozen=True, kw_only=True)
class RankSettings:
    device: str = "auto"
    """cpu, opencl, opencl:N, or auto (a GPU if it is faster). A list gives one for each rank."""
    threads: Annotated[int | None, Parameter(validator=Number(gte=1, lte=1024))] = None
    """CPU threads per rank. Default: the host's usable cores, divided among its ranks."""
    kernels: Kernels | None = None
    """The instruction set of the CPU kernels. Default: the fastest that the processor has."""
    timeout: Annotated[
        float, Parameter(env_var="SPMD_TIMEOUT", validator=Number(gte=1, lte=1e6))
    ] = 30
    """Seconds without a heartbeat after which a rank counts as lost. Busy ranks send them too."""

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
    model: Annotated[str, Parameter(alias="-m", env_var="SPMD_MODEL")] = DEFAULT_MODEL
    """A .h5 file; or a Hub name (OWNER/REPO[:QUANT], or a URL), a checkpoint folder, a .gguf or a
    .m file, repacked once into $SPMD_CACHE."""
    chat_template: Path | None = None
    """A file with a Jinja chat template, to use in place of the model's."""
    context: Count = None
    """The context length in tokens. Default: the model's, reduced to fit in memory."""
    cache_tokens: Count = None
    """Tokens in the KV cache, which all sequences share. Default: --context, more for a batch."""
    cache_type: Literal["f16", "q8"] = "f16"
    """The KV cache's format. q8 halves it and is faster at long contexts, but is less accurate."""
    max_step_tokens: Annotated[int | None, Parameter(validator=Number(gte=1))] = None
    """The most tokens in a forward pass, up to 256. Default: as many as do not stall streams."""
    draft: str = "auto"
    """Speculative decoding: ngram (prompt lookup), mtp (also the model's own draft head), auto
    (that head where it pays), none, or a small draft model."""
    mtp_placement: Literal["auto", "split", "one"] = "auto"
    """Split that head over ranks, or run it on one. auto follows the planner's forecast."""
    mtp_vocabulary: Literal["auto", "full", "reduced"] = "auto"
    """The tokens that it may draft. auto is the first quarter, while the text keeps to those."""
    trace: Path | None = None
    """Write every rank's ops and waits to this file, for Perfetto."""
    rank: RankSettings = RankSettings()
    cluster: ParallelConfig = ParallelConfig()

    @property
    def workload_fields(self) -> dict[str, Any]:
        """The fields of a `Workload` that these flags set."""
        tokens = {"context": self.context, "cache_tokens": self.cache_tokens}
        return tokens | {
            "quantizes_cache": self.cache_type == "q8",
            "mtp": {"auto": "auto", "mtp": "always"}.get(self.draft.lower(), "never"),
            "mtp_placement": self.mtp_placement,
            "mtp_vocabulary": self.mtp_vocabulary,
        }

    @property
    def has_draft_model(self) -> bool:
        return self.draft.lower() not in DRAFT_WORDS


@Parameter(name="*", group="Sampling")
@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    max_tokens: Count = None
    """The most tokens to generate. Default: until the model stops or the context is full."""
    ignore_eos: bool = False
    """Keep generating past the model's stop tokens."""
    stop: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True, json_list=False)] = ()
    """End the answer before this text. May be repeated."""
    stop_token_ids: tuple[int, ...] = ()
    """End the answer at this token, as at the model's own stop tokens. May be repeated."""
    temperature: Annotated[float | None, Parameter(validator=Number(gte=0, lte=1000))] = None
    """The sampling temperature; 0 is greedy. Default: the model's, or 0.7."""
    top_k: Annotated[int | None, Parameter(validator=Number(gte=0))] = None
    """Sample from the K most likely tokens; 0 keeps all. Default: the model's."""
    top_p: Annotated[float | None, Parameter(validator=Number(gt=0, lte=1))] = None
    """Sample from the most likely tokens that add up to this probability. Default: the model's."""
    min_p: Annotated[float | None, Parameter(validator=Number(gte=0, lte=1))] = None
    """Drop tokens below this fraction of the top token's probability. Default: the model's."""
    seed: int | None = None
    """The same seed gives the same answer. Default: a new one each time."""
    presence_penalty: Penalty = 0.0
    """Subtracted from the logit of each token that has been generated already."""
    frequency_penalty: Penalty = 0.0
    """Subtracted from a token's logit once for each time that it has been generated."""
    repetition_penalty: Annotated[float | None, Parameter(validator=Number(gte=0.01, lte=100))] = (
        None
    )
    """Above 1, makes tokens of the prompt and the answer less likely. Default: the model's."""
    logit_bias: Biases = field(default_factory=dict)
    """Added to tokens' logits: a JSON object from token ids to numbers from -100 to 100."""
    logprobs: Annotated[int | None, Parameter(validator=Number(gte=0, lte=20))] = None
    """Report each token's log-probability, and those of this many top tokens."""
    prompt_logprobs: Annotated[int | None, Parameter(validator=Number(gte=0, lte=20))] = None
    """The same for each token of the prompt."""

    def changed(self, changes: Mapping[str, Any]) -> "SamplingSettings":
        """As the function `changed`, but a prompt that is scored may have a `max_tokens` of 0."""
        is_scored = changes.get("prompt_logprobs", self.prompt_logprobs) is not None
        if is_scored and isinstance(limit := changes.get("max_tokens"), Real) and limit == 0:
            return replace(changed(self, {**changes, "max_tokens": None}), max_tokens=0)
        return changed(self, changes)

    def check(self) -> None:
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise UserError("each logit_bias must be from -100 to 100")
        if len(self.stop) > MAX_STOPS or any(len(stop) > 1000 for stop in self.stop):
            raise UserError(f"there may be {MAX_STOPS} stop strings, of 1000 characters each")
        if len(self.stop_token_ids) > MAX_STOP_TOKENS:
            raise UserError(f"there may be {MAX_STOP_TOKENS} stop_token_ids")


def changed[S](settings: S, changes: Mapping[str, Any]) -> S:
    """Returns a copy with some fields replaced, each checked against its flag's type and range."""
    import msgspec  # slow to import

    types, checked = _field_types(cast(Any, type(settings))), {}
    for name, value in changes.items():
        if name not in types:
            raise UserError(f"there is no option {name!r:.60}")
        if value is None:
            continue
        try:
            # Bytes stay as they are, or they would pass for text, in base64.
            plain = msgspec.to_builtins(
                value, builtin_types=(bytes,), str_keys=True, enc_hook=_builtin
            )
            plain = whole_numbers(plain)
            checked[name] = msgspec.convert(plain, types[name], str_keys=True, dec_hook=_path)
            for flag in getattr(types[name], "__metadata__", ()):
                for validator in flag.validator:
                    validator(types[name], checked[name])
        except (msgspec.ValidationError, ValueError, TypeError, RecursionError) as error:
            raise UserError(f"{name}: {error}") from None
    return replace(settings, **checked)  # type: ignore[type-var]


def whole_numbers(value: Any) -> Any:
    """Returns 3 for 3.0, alone or in a list, since tables often hold integers as floats."""

    def whole(each: Any) -> Any:
        return (
            int(each) if type(each) is float and each.is_integer() and abs(each) <= 2**53 else each
        )

    return list(map(whole, value)) if isinstance(value, list | tuple) else whole(value)


def _builtin(value: Any) -> Any:
    """Returns the plain form of NumPy's scalars and arrays, of paths and of other collections."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, str | os.PathLike):
        return str(value)
    return dict(value) if isinstance(value, Mapping) else list(value)


@cache
def _field_types(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def _path(_: type, text: str) -> Path:
    return Path(text)
