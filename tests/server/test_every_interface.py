"""One greedy prompt gives the same text, however it is asked. Every job has 2 ranks."""

import json

import anthropic
import pytest

from support import jobs, servers

PROMPT, SYSTEM, TOKENS = "Why is the sky blue?", "Answer as a pirate would.", 12
USER = {"role": "user", "content": PROMPT}
MESSAGES = [{"role": "system", "content": SYSTEM}, USER]
GREEDY = {"temperature": 0, "max_tokens": TOKENS}
SCRIPT = f"""
import json, sys, spmd
llm = spmd.LLM(sys.argv[1], plan="tensor", device="cpu")
prompts, chats = (iter([each]) if llm.rank == 0 else None for each in ({PROMPT!r}, {MESSAGES}))
texts = [
    llm.generate(prompts, system={SYSTEM!r}, **{GREEDY})[0].text,
    llm.chat(chats, n=2, **{GREEDY})[0][1].message["content"],
    "".join(llm.stream({MESSAGES}, **{GREEDY})),
]
scores = llm.score({MESSAGES}, [texts[0], texts[0][::-1]])
if llm.rank == 1:
    print(json.dumps([texts, scores]))
"""


@pytest.fixture(scope="module")
def model(model_file):
    return model_file("HuggingFaceTB/SmolLM2-135M-Instruct", "q4")


@pytest.fixture(scope="module")
def wanted(model):
    flags = ("--prompt", PROMPT, "--system", SYSTEM, "--temperature", 0, "--max-tokens", TOKENS)
    (answer,) = jobs.infer(model, *flags, ranks=2)
    assert len(answer["token_ids"]) == TOKENS and answer["text"].strip()
    return answer["text"]


def test_python(model, wanted):
    done = jobs.run(jobs.python("-c", SCRIPT, model, ranks=2))
    texts, (greedy, backwards) = json.loads(done.stdout)
    assert texts == [wanted] * 3 and backwards < greedy < 0


def test_batch_lines(model, wanted, tmp_path):
    own = {"id": "own", "prompt": PROMPT, "system": SYSTEM, **GREEDY}
    body = {"model": "m", "messages": MESSAGES, **GREEDY}
    theirs = {"custom_id": "theirs", "method": "POST", "url": "/v1/chat/completions", "body": body}
    input, output = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    input.write_text(f"{json.dumps(own)}\n{json.dumps(theirs)}\n")
    jobs.infer(model, "--input", input, "--output", output, ranks=2)
    results = map(json.loads, output.read_text().splitlines())
    theirs, own = sorted(results, key=lambda result: "text" in result)
    assert own["text"] == theirs["response"]["body"]["choices"][0]["message"]["content"] == wanted


def test_the_server(model, wanted):
    with servers.serving(model) as server:
        client = server.client
        chat = client.chat.completions.create(model="m", messages=MESSAGES, **GREEDY)
        assert chat.choices[0].message.content == wanted
        turns = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in MESSAGES)
        text = client.completions.create(
            model="m", prompt=f"{turns}<|im_start|>assistant\n", **GREEDY
        )
        assert text.choices[0].text == wanted
        response = client.responses.create(
            model="m", instructions=SYSTEM, input=PROMPT, temperature=0, max_output_tokens=TOKENS
        )
        assert response.output_text == wanted
        with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as other:
            message = other.messages.create(
                model="m",
                system=SYSTEM,
                messages=[USER],
                max_tokens=TOKENS,
                extra_body={"temperature": 0},
            )
        assert message.content[0].text == wanted
