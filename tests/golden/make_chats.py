"""Writes digests of the prompts that transformers renders with the published chat templates.

PYTHONPATH=tests python -P tests/golden/make_chats.py LLAMA_CPP/models/templates
"""

import json
import sys
from itertools import product
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from support import chats

digests = {}
for name, (kind, (messages, tools)) in product(chats.TEMPLATES, chats.CHATS.items()):
    source = Path(sys.argv[1], f"{name}.jinja").read_text()
    (prompt,), _ = render_jinja_template(
        [messages], tools or None, None, source, add_generation_prompt=True, **chats.VARIABLES
    )
    digests[f"{name}: {kind}"] = chats.digest(prompt)
Path(__file__).with_name("chats.json").write_text(json.dumps(digests, indent=1) + "\n")
