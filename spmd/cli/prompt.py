"""The flags that give the prompt."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from spmd.config import Count
from spmd.errors import UserError
from spmd.text.limits import read_text_file

FreeText = Annotated[str | None, Parameter(allow_leading_hyphen=True)]


@Parameter(name="*", group="Prompt")
@dataclass(frozen=True, kw_only=True)
class PromptSettings:
    prompt: Annotated[str | None, Parameter(alias="-p", allow_leading_hyphen=True)] = None
    """Answer this and exit. With no prompt, each line of standard input is a turn of a chat."""
    prompt_file: Path | None = None
    """Read the prompt from a UTF-8 file."""
    prompt_token_ids: tuple[int, ...] = ()
    """Continue these tokens, given as a JSON list."""
    system: FreeText = None
    """The system message."""
    raw: bool = False
    """Continue the text as it is, with no chat template."""
    template_arg: tuple[str, ...] = ()
    """KEY=VALUE for the chat template, such as enable_thinking=false. May be repeated."""
    reasoning_effort: str | None = None
    """How long to reason, such as low or high, if the model has such a setting."""
    schema: str | None = None
    """Make the answer fit this JSON Schema: a file, or the JSON itself."""
    tools: str | None = None
    """Offer these functions, listed as in OpenAI's API: a file, or the JSON itself."""
    tool_choice: str | None = None
    """auto, none, required, or the name of the function to call."""
    n: Annotated[Count, Parameter(name="--n")] = None
    """Give this many answers to each prompt."""

    def fields(self) -> dict[str, Any]:
        """Returns the fields of a request that these flags set, but for its prompt."""
        fields = {name: getattr(self, name) for name in ("system", "raw", "reasoning_effort", "n")}
        fields["template_args"] = template_variables(self.template_arg)
        if self.schema is not None:
            schema = {"schema": _read_json("--schema", self.schema)}
            fields["response_format"] = {"type": "json_schema", "json_schema": schema}
        if self.tools is not None:
            fields["tools"] = _read_json("--tools", self.tools)
        named = {"type": "function", "function": {"name": self.tool_choice}}
        is_word = self.tool_choice in (None, "auto", "none", "required")
        return fields | {"tool_choice": self.tool_choice if is_word else named}

    def read(self) -> str | list[int] | None:
        """Returns the single prompt, or None for a chat."""
        if self.prompt_token_ids:
            if self.prompt is not None or self.prompt_file:
                raise UserError("give --prompt-token-ids or a text, not both")
            return list(self.prompt_token_ids)
        if self.prompt is not None and self.prompt_file:
            raise UserError("give --prompt or --prompt-file, not both")
        if self.raw and (self.system is not None or self.template_arg):
            raise UserError("--raw uses no chat template, so it has no --system or --template-arg")
        text = self.prompt
        if self.prompt_file:
            text = read_text_file(self.prompt_file)
            text = text if self.raw else text.strip("\n")
        if text == "":
            raise UserError("the prompt is empty")
        return text


def _read_json(flag: str, given: str) -> Any:
    text = given if given.lstrip().startswith(("{", "[")) else read_text_file(Path(given))
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{flag} is not valid JSON: {error}") from None


def template_variables(arguments: Sequence[str]) -> dict[str, Any]:
    variables = {}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals:
            raise UserError(f"--template-arg {argument} is not of the form KEY=VALUE")
        try:
            is_word = value.lower() in ("true", "false", "null")
            variables[key] = json.loads(value.lower() if is_word else value)
        except ValueError:
            variables[key] = value
    return variables
