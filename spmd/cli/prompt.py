"""The flags that give the prompt."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from spmd.errors import UserError
from spmd.text.limits import read_text_file

FreeText = Annotated[str | None, Parameter(allow_leading_hyphen=True)]


@Parameter(name="*", group="Prompt")
@dataclass(frozen=True, kw_only=True)
class PromptSettings:
    prompt: FreeText = None
    """Answer this and exit. With no prompt, each line of standard input is a turn of a chat."""
    prompt_file: Path | None = None
    """Read the prompt from a UTF-8 file."""
    system: FreeText = None
    """The system message."""
    raw: bool = False
    """Continue the text as it is, with no chat template."""
    template_arg: tuple[str, ...] = ()
    """KEY=VALUE for the chat template, such as enable_thinking=false. May be repeated."""

    def read(self) -> str | None:
        """Returns the single prompt, or None for a chat."""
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
