"""Request bodies, as OpenAI's API has them."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from spmd.config import whole_numbers
from spmd.protocol.errors import ApiError
from spmd.protocol.limits import MAX_CHOICES, MAX_MESSAGES, MAX_SCHEMA_BYTES, MAX_TOKENIZED

# Fields that are accepted and ignored, since they do not affect the output.
IGNORED = {
    *("model", "metadata", "store", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "id_slot", "keep_alive"),
    *("timings_per_token", "return_progress", "mirostat_tau", "mirostat_eta", "repeat_last_n"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    *("xtc_threshold", "dynatemp_exponent", "request_id", "prompt_cache_options"),
}
# Unsupported fields, which are accepted only at the value that turns them off.
NEUTRAL = {
    **dict.fromkeys(["best_of", "typical_p", "tfs_z", "length_penalty"], 1),
    **dict.fromkeys(["mirostat", "top_a", "dry_multiplier", "xtc_probability", "min_tokens"], 0),
    **dict.fromkeys(["dynatemp_range", "min_keep", "n_keep", "n_probs", "priority"], 0),
    **dict.fromkeys(["top_n_sigma", "n_predict"], -1),
    **dict.fromkeys(["echo", "use_beam_search", "early_stopping", "return_token_ids"], False),
    **dict.fromkeys(["include_stop_str_in_output", "post_sampling_probs"], False),
    **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens"], True),
    **dict.fromkeys(["include_reasoning", "parse_tool_calls"], True),
    **{name: [] for name in ("functions", "bad_words", "documents", "lora", "tools")},
    **dict.fromkeys(["suffix", "grammar"], ""),
    "function_call": "none",
    "reasoning_format": "auto",
    "modalities": ["text"],
    "verbosity": "medium",
}
# Other servers' ways to leave out a field of ours.
UNSET = {"logit_bias": [], "response_format": {}, "reasoning_effort": "", "tool_choice": ""}
Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,128}\Z")]
Token = Annotated[int, Meta(ge=0)]
Schema = dict[str, Any]


class StreamOptions(Struct):
    include_usage: bool | None = None


class Sampling(Struct, kw_only=True):
    """The fields of `SamplingSettings`, which checks their ranges."""

    max_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None

    def given(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Sampling.__struct_fields__}


class JsonSchema(Struct):
    schema: Schema
    strict: bool | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: Schema | None = None  # where llama-server has it


class Body(Sampling, kw_only=True):
    max_completion_tokens: int | None = None
    repeat_penalty: float | None = None  # llama-server's name for repetition_penalty
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    user: Any = None
    safety_identifier: Any = None  # OpenAI's newer name for the user
    cache_salt: Any = None
    prompt_logprobs: int | None = None

    @property
    def cache_namespace(self) -> bytes:
        """Requests share the prefix cache only if this is equal."""
        return msgspec.json.encode([self.user, self.safety_identifier, self.cache_salt])


class TextBody(Body, kw_only=True):
    prompt: str | list[Token | str | list[Token]]
    logprobs: int | None = None
    echo: bool = False
    suffix: str = ""


class ContentPart(Struct):
    type: str
    text: str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | Schema = "{}"


class ToolCall(Struct):
    function: CalledFunction
    id: str = ""


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class OwnMessage(Message):
    """One from Python or a batch line, which may have keys that only its template knows."""

    extra: dict[str, Any] = {}


class Function(Struct):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class ChatBody(Body, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: list[Tool] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Name | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


class TokenizeBody(Struct):
    content: Annotated[str, Meta(max_length=MAX_TOKENIZED)]
    add_special: bool = False


class DetokenizeBody(Struct):
    tokens: Annotated[list[Token], Meta(max_length=MAX_TOKENIZED)]


def read_body[B: Struct](data: bytes, kind: type[B]) -> B:
    """Returns the validated body, or raises ApiError."""
    try:
        fields = msgspec.json.decode(data.decode("utf-8-sig"), type=dict[str, Any])
    except msgspec.ValidationError as error:
        raise ApiError(str(error)[:300]) from None
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    return from_fields(fields, kind)


def from_fields[B: Struct](fields: dict[str, Any], kind: type[B]) -> B:
    """Returns the validated body, or raises ApiError. A null field counts as left out."""
    try:
        fields = {
            name: whole_numbers(value)
            for name, value in fields.items()
            if value is not None and value != UNSET.get(name)
        }
        for name in fields.keys() - IGNORED - set(kind.__struct_fields__):
            if name not in NEUTRAL or fields[name] != NEUTRAL[name]:
                name = name[:80]
                raise ApiError(f"{name} is not supported", name, code="unsupported_parameter")
        schemas = [name for name in ("tools", "response_format") if name in fields]
        if sum(len(msgspec.json.encode(fields[name])) for name in schemas) > MAX_SCHEMA_BYTES:
            raise ApiError(f"schemas may have {MAX_SCHEMA_BYTES} bytes in all", schemas[0])
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        field = re.search(r"`\$\.(\w+)|field `(\w+)`$", str(error))
        raise ApiError(str(error)[:300], field and (field[1] or field[2])) from None
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
