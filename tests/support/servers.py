"""Real servers on real ranks, and models whose templates have tools."""

import json
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import openai
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import AddedToken

from spmd.io.resolve import resolve
from support import jobs, tiny

TURN = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>\n{% endfor %}"
)
START = "{% if tools %}{{ tools | tojson }}{% endif %}"
END = "<|im_start|>assistant\n"
THINK = "{% if think is defined %}<think>\n{% else %}<think>\n\n</think>\n\n{% endif %}{{ nudge }}"
THINK += "{{ reasoning_effort }}"
QWEN_TOKENS = [(text, False) for text in ("<tool_call>", "</tool_call>", "<think>", "</think>")]
# How each family's template writes a call, and the tokens that it adds: (text, is special).
FAMILIES = {
    "qwen": (
        "<tool_call>\n{{ c.function | tojson }}\n</tool_call>",
        QWEN_TOKENS,
    ),
    "qwen-xml": (
        "<tool_call>\n<function={{ c.function.name }}>\n"
        "{% for key, value in c.function.arguments | items %}"
        "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        QWEN_TOKENS,
    ),
    "llama": ('{# ipython #}{"name": "{{ c.function.name }}", "parameters": {}}', []),
    "mistral": ("[TOOL_CALLS][{{ c.function | tojson }}]", [("[TOOL_CALLS]", True)]),
    "mistral-bare": (
        "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}",
        [("[TOOL_CALLS]", True), ("[ARGS]", True)],
    ),
    "granite": (None, [("<|tool_call|>", True)]),
}


def family_model(folder, family, template=None, markers=()):
    call, tokens = FAMILIES[family]
    tokens = [(each, True) for each in markers] or tokens
    tiny.write_checkpoint(folder, tiny.BASE | {"max_position_embeddings": 4096})
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([AddedToken(text, special=is_special) for text, is_special in tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    calls = f"{{% for c in m.tool_calls %}}{call}{{% endfor %}}" if call else "{# <|tool_call|> #}"
    template = template or START + TURN.replace("CALLS", calls) + END + THINK * (family == "qwen")
    config = {"chat_template": template, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return resolve(str(folder), "q8_0")


@contextmanager
def serving(model, *flags, ranks=2, key="unused", start=("-m", "spmd.serve"), **environment):
    flags = ("--model", model, "--port", 0, "--json", "--plan", "tensor", "--device", "cpu", *flags)
    with jobs.started(jobs.python(*start, *flags, ranks=ranks), **environment) as job:
        line = job.stdout.readline()
        assert line, job.stderr.read()
        url = json.loads(line)["url"]
        with openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client:
            server = SimpleNamespace(url=url, client=client, job=job, model=model)
            yield server
        job.send_signal(signal.SIGTERM)
        server.log = job.stderr.read()
        assert "Traceback" not in server.log, server.log


def metrics(server):
    text = server.client.get(f"{server.url}/metrics", cast_to=str)
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {(s.name, s.labels["rank"]) if "rank" in s.labels else s.name: s.value for s in samples}
