"""A checkpoint's tokenizer, chat template, stop tokens and sampling defaults."""

from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer

from spmd.errors import UserError, about, reading
from spmd.io.sources.generation import end_token_ids, sampling_defaults
from spmd.io.sources.paths import TEMPLATE_FOLDER
from spmd.io.sources.source import TextAssets
from spmd.io.sources.tiktoken_model import read_tiktoken
from spmd.io.sources.tokenizer_config import TokenizerConfig
from spmd.text.spec import TextSpec
from spmd.text.template import join_templates

TIKTOKEN = "tiktoken.model"
TEXT_FILES = [
    "tokenizer.json",
    TIKTOKEN,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{TEMPLATE_FOLDER}/*.jinja",
]


def read_json(path: Path) -> dict[str, Any]:
    with reading(path, "JSON object"):
        return msgspec.json.decode(path.read_text("utf-8-sig"), type=dict[str, Any])


def read_text(path: Path) -> TextAssets:
    """Reads a tokenizer.json or a tiktoken.model, and the other TEXT_FILES that lie beside it."""
    folder = path.parent
    if not path.exists() and (folder / TIKTOKEN).exists():
        path = folder / TIKTOKEN
    if not path.exists():
        raise UserError(f"{path} does not exist; give the model's tokenizer with --tokenizer")
    config = _tokenizer_config(folder)
    converted = read_tiktoken(path, config) if path.name == TIKTOKEN else None
    with reading(path, "tokenizer", Exception):  # tokenizers raises plain Exceptions
        tokenizer_json = converted or path.read_text("utf-8-sig")
        tokenizer = Tokenizer.from_str(tokenizer_json)
    before, model_type = tokenizer.to_str(), _merged_json(folder, "config.json").get("model_type")
    with about(folder / "tokenizer_config.json", "tokenizer config"):
        config.apply(tokenizer, model_type)
    if (after := tokenizer.to_str()) != before:
        tokenizer_json = after
    return TextAssets(tokenizer_json, _text_spec(folder, config, tokenizer), tokenizer)


def complete_text(given: TextAssets, folder: Path) -> TextAssets:
    """Returns the user's tokenizer, with the settings that it lacks taken from a checkpoint."""
    tokenizer = given.parsed or Tokenizer.from_str(given.tokenizer_json)
    return given.completed_by(_text_spec(folder, _tokenizer_config(folder), tokenizer))


def _text_spec(folder: Path, config: TokenizerConfig, tokenizer: Tokenizer) -> TextSpec:
    # As in transformers, config.json sets sampling only if there is no generation_config.json.
    path = folder / "generation_config.json"
    path = path if path.exists() else folder / "config.json"
    settings = _merged_json(folder, path.name)
    eos_ids = _merged_json(folder, "config.json", "generation_config.json").get("eos_token_id", [])
    with about(path, "generation config"):
        sampling = sampling_defaults(settings, "remove that key")
        stops = set(msgspec.convert(eos_ids if isinstance(eos_ids, list) else [eos_ids], list[int]))
    added = tokenizer.get_added_tokens_decoder()
    stops |= end_token_ids({id: token.content for id, token in added.items()})
    if (eos := tokenizer.token_to_id(config.named_tokens.get("eos_token", ""))) is not None:
        stops.add(eos)
    template = join_templates(_templates(folder, config))
    return TextSpec(template, config.named_tokens, tuple(sorted(stops)), sampling)


def _merged_json(folder: Path, *names: str) -> dict[str, Any]:
    """Returns the keys that are not null in those files that exist. A later file wins."""
    files = [read_json(folder / name) for name in names if (folder / name).exists()]
    return {key: value for file in files for key, value in file.items() if value is not None}


def _tokenizer_config(folder: Path) -> TokenizerConfig:
    fields = _merged_json(folder, "special_tokens_map.json", "tokenizer_config.json")
    if template := _merged_json(folder, "chat_template.json").get("chat_template"):
        fields["chat_template"] = template
    with reading(folder / "tokenizer_config.json", "tokenizer config"):
        return TokenizerConfig.parse(fields)


def _templates(folder: Path, config: TokenizerConfig) -> dict[str, str]:
    """Returns the templates by name. A chat_template.jinja replaces all those of the config."""
    given = config.chat_template or {}
    if isinstance(given, list):
        given = {each.name: each.template for each in given}
    templates = {"default": given} if isinstance(given, str) else given
    paths = {path.stem: path for path in (folder / TEMPLATE_FOLDER).glob("*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        paths["default"], templates = default, {}
    for name, path in paths.items():
        with reading(path, "chat template"):
            templates[name] = path.read_text("utf-8-sig")
    return templates
