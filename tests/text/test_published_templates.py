"""A client's messages, rendered by the models' own templates, against transformers."""

import json

import msgspec
import pytest

from spmd.protocol import bodies
from spmd.protocol.messages import for_template, template_message
from spmd.text.template import ChatTemplate
from spmd.text.tokenizer import Tokenizer
from support import chats, jobs, tiny
from support.answers import published_template


@pytest.mark.parametrize("kind", chats.CHATS)
@pytest.mark.parametrize("name", chats.TEMPLATES)
def test_prompts_are_as_in_transformers(name, kind):
    source, (given, tools) = published_template(name), chats.CHATS[kind]
    messages = list(map(template_message, msgspec.convert(given, list[bodies.Message])))
    # Without the tools, which spmd lists in the system prompt if the template does not.
    messages = for_template(source, messages, [], Tokenizer(tiny.byte_tokenizer().to_str()))
    prompt = ChatTemplate(source, chats.VARIABLES).render(messages, {"tools": tools or None})
    golden = json.loads((jobs.GOLDEN / "chats.json").read_text())
    assert chats.digest(prompt) == golden[f"{name}: {kind}"], prompt
