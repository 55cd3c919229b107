"""A model's own chat template, run in Jinja's sandbox with the helpers that templates expect."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from spmd.errors import UserError, about
from spmd.text.builtin_templates import BUILTIN_TEMPLATES

NO_TOKENS = {"bos_token": "", "eos_token": ""}
JINJA_TAG = re.compile(r"\{[{%]")


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        if not JINJA_TAG.search(source):
            source = _builtin(source)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        # `generation` blocks mark the assistant's text for training, and change no output.
        source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise UserError(f"the chat template is broken ({error}); try --raw") from error
        self._variables = {
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            **variables,
        }

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """With `continue_final_message`, the text ends where the last message's content does."""
        if not variables.get("continue_final_message"):
            return self._render(messages, variables)
        *earlier, last = messages
        end = secrets.token_hex(16)
        marked = [*earlier, {**last, "content": last["content"] + end}]
        text = self._render(marked, {**variables, "add_generation_prompt": False})
        if end not in text:
            raise UserError("the chat template drops the last message, so it cannot be continued")
        return text[: text.rindex(end)]

    def _render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({**self._variables, **variables, "messages": messages})
        except Exception as error:  # a template is a program, and can raise anything
            raise UserError(f"the model's chat template refused these messages: {error}") from error


@lru_cache(4)
def shows_system(source: str) -> bool:
    """Returns whether a template has a place for a system prompt."""
    probe = [{"role": "system", "content": "<system>"}, {"role": "user", "content": "Hi"}]
    try:
        return "<system>" in ChatTemplate(source, {}).render(probe, NO_TOKENS)
    except UserError:
        return False


def read_template(path: Path) -> str:
    """Returns the template in a user's file, once it is known to compile."""
    with about(path, "chat template"):
        source = path.read_text("utf-8-sig")
        if not JINJA_TAG.search(source):
            raise ValueError("it has no Jinja tags")
        ChatTemplate(source, {})
    return source


def join_templates(templates: Mapping[str, str]) -> str | None:
    """Returns one template that chooses among a model's named ones, as transformers does."""
    if "tool_use" not in templates:
        return templates.get("default")
    lacking = "{{ raise_exception('it is only for requests with tools') }}"
    # Jinja drops a template's last newline, and the first one after a tag.
    tool_use, default = (
        re.sub(r"\r?\n\Z", "", templates.get(name, lacking)) for name in ("tool_use", "default")
    )
    return f"{{% if tools is not none %}}\n{tool_use}{{%+ else %}}\n{default}{{%+ endif %}}"


def _builtin(name: str) -> str:
    if source := BUILTIN_TEMPLATES.get(name.strip().lower()):
        return source
    raise UserError(
        f"the model's chat template is only the name {name!r:.40}, which is not known; "
        "use --raw, or give the model's hub id as --tokenizer"
    )


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The arguments are those of transformers' filter, in its order."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
