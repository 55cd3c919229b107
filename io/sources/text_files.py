"""A checkpoint's tokenizer, chat template, stop tokens and sampling defaults."""

from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from tokenizers import Tokenizer

from spmd.io.errors import UserError, reading
from spmd.io.sources.source import Text
from spmd.io.spec import SamplingDefaults, TextSpec

TEXT_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
]
Fraction = Annotated[float, Meta(ge=0, le=1)]


class _Token(Struct):
    content: str


class _NamedTemplate(Struct):
    name: str
    template: str


class _TokenizerConfig(Struct):
    chat_template: str | list[_NamedTemplate] | None = None
    bos_token: str | _Token | None = None
    eos_token: str | _Token | None = None
    unk_token: str | _Token | None = None
    pad_token: str | _Token | None = None


class _GenerationConfig(Struct):
    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, Meta(ge=0)] | None = None
    top_k: int | None = None  # some write -1 for none
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Meta(gt=0)] | None = None


def read_json(path: Path) -> dict[str, Any]:
    with reading(path, "JSON object"):
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])


def read_text(path: Path) -> Text:
    """From a tokenizer.json, and whichever of its companions lie beside it."""
    if not path.exists():
        raise UserError(f"{path} does not exist; give the model's tokenizer with --tokenizer")
    with reading(path, "tokenizer", Exception):  # all that tokenizers raises
        tokenizer_json = path.read_text("utf-8-sig")
        Tokenizer.from_str(tokenizer_json)
    return Text(tokenizer_json, read_text_spec(path.parent, tokenizer_json))


def read_text_spec(folder: Path, tokenizer_json: str) -> TextSpec:
    def merged(*names: str) -> dict[str, Any]:
        files = [read_json(folder / name) for name in names if (folder / name).exists()]
        return {key: value for file in files for key, value in file.items() if value is not None}

    with reading(folder / "tokenizer_config.json", "tokenizer config"):
        fields = merged("special_tokens_map.json", "tokenizer_config.json")
        config = msgspec.convert(fields, _TokenizerConfig)
    with reading(folder / "generation_config.json", "generation config"):
        fields = merged("config.json", "generation_config.json")
        generation = msgspec.convert(fields, _GenerationConfig)

    named = {
        name: token.content if isinstance(token, _Token) else token
        for name in ("bos_token", "eos_token", "unk_token", "pad_token")
        if (token := getattr(config, name))
    }
    ends = generation.eos_token_id
    stops = [*(ends if isinstance(ends, list) else [ends])]
    stops.append(Tokenizer.from_str(tokenizer_json).token_to_id(named.get("eos_token", "")))
    stop_ids = tuple(sorted({stop for stop in stops if stop is not None}))
    return TextSpec(_template(folder, config), named, stop_ids, sampling_defaults(fields))


def _template(folder: Path, config: _TokenizerConfig) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        with reading(path, "chat template"):
            return path.read_text("utf-8-sig")
    if isinstance(config.chat_template, list):
        return {each.name: each.template for each in config.chat_template}.get("default")
    return config.chat_template


def sampling_defaults(generation_config: dict[str, Any]) -> SamplingDefaults:
    config = msgspec.convert(generation_config, _GenerationConfig)
    if config.do_sample is False:
        return SamplingDefaults(temperature=0.0)
    given = {name: getattr(config, name) for name in SamplingDefaults.__struct_fields__}
    return SamplingDefaults(**{name: value for name, value in given.items() if value is not None})
