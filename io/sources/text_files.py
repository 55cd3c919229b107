"""A checkpoint's tokenizer, chat template, stop tokens and sampling defaults."""

from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer

from spmd.errors import UserError, about, reading
from spmd.io.sources.generation import end_token_ids, sampling_defaults
from spmd.io.sources.paths import TEMPLATE_FOLDER
from spmd.io.sources.source import Text
from spmd.io.sources.tokenizer_config import TokenizerConfig
from spmd.text.spec import TextSpec
from spmd.text.template import join_templates

TEXT_FILES = [
    "tokenizer.json",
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


def read_text(path: Path) -> Text:
    """From a tokenizer.json, and whichever of its companions lie beside it."""
    if not path.exists():
        raise UserError(f"{path} does not exist; give the model's tokenizer with --tokenizer")
    with reading(path, "tokenizer", Exception):  # all that tokenizers raises
        tokenizer_json = path.read_text("utf-8-sig")
        tokenizer = Tokenizer.from_str(tokenizer_json)
    folder, before = path.parent, tokenizer.to_str()
    config, model_type = _tokenizer_config(folder), _merged(folder, "config.json").get("model_type")
    with about(folder / "tokenizer_config.json", "tokenizer config"):
        config.apply(tokenizer, model_type)
    if (after := tokenizer.to_str()) != before:
        tokenizer_json = after
    return Text(tokenizer_json, read_text_spec(folder, tokenizer_json))


def read_text_spec(folder: Path, tokenizer_json: str) -> TextSpec:
    config, tokenizer = _tokenizer_config(folder), Tokenizer.from_str(tokenizer_json)
    # As in transformers, config.json has a say in sampling only if it stands alone.
    path = folder / "generation_config.json"
    path = path if path.exists() else folder / "config.json"
    settings = _merged(folder, path.name)
    ends = _merged(folder, "config.json", "generation_config.json").get("eos_token_id", [])
    with about(path, "generation config"):
        sampling = sampling_defaults(settings, "remove that key")
        stops = set(msgspec.convert(ends if isinstance(ends, list) else [ends], list[int]))
    added = tokenizer.get_added_tokens_decoder()
    stops |= end_token_ids({id: token.content for id, token in added.items()})
    if (eos := tokenizer.token_to_id(config.named_tokens.get("eos_token", ""))) is not None:
        stops.add(eos)
    template = join_templates(_templates(folder, config))
    return TextSpec(template, config.named_tokens, tuple(sorted(stops)), sampling)


def _merged(folder: Path, *names: str) -> dict[str, Any]:
    """The keys that are set in those files that exist. A later file wins."""
    files = [read_json(folder / name) for name in names if (folder / name).exists()]
    return {key: value for file in files for key, value in file.items() if value is not None}


def _tokenizer_config(folder: Path) -> TokenizerConfig:
    fields = _merged(folder, "special_tokens_map.json", "tokenizer_config.json")
    if template := _merged(folder, "chat_template.json").get("chat_template"):
        fields["chat_template"] = template
    with reading(folder / "tokenizer_config.json", "tokenizer config"):
        return TokenizerConfig.parse(fields)


def _templates(folder: Path, config: TokenizerConfig) -> dict[str, str]:
    """By name. A template in a file of its own replaces all those of the config."""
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
