"""What Python and the command line can ask for."""

import json
from functools import partial

import jsonschema
import numpy as np
import pytest
from tqdm import tqdm

import spmd
from spmd.errors import UserError
from support import jobs, servers

GREEDY = {"temperature": 0, "max_tokens": 6}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Rome", "Oslo"]}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return servers.family_model(tmp_path_factory.mktemp("qwen") / "model", "qwen")


@pytest.fixture(scope="module")
def llm(model):
    with spmd.LLM(model, device="cpu", batch=np.int64(4), context=np.float64(1024)) as llm:
        yield llm


def user(content):
    return [{"role": "user", "content": content}]


def ids(answers):
    return [(each.prompt_token_ids, each.token_ids) for each in answers]


def test_arrays_scalars_and_iterables_equal_lists(llm):
    wanted = ids(llm.generate(["a", "b"], seed=3, max_tokens=5, top_p=0.5, logit_bias={7: 2}))
    asked = {"seed": np.int64(3), "max_tokens": 5.0, "top_p": np.float32(0.5)}
    asked |= {"logit_bias": {np.int32(7): np.float64(2)}, "raw": np.False_, "stop": np.array([])}
    for prompts in (np.array(["a", "b"]), iter("ab"), {"a": 1, "b": 2}.keys(), map(np.str_, "ab")):
        assert ids(llm.generate(prompts, **asked)) == wanted
    assert llm.generate([]) == []


def test_tokens_continue_as_their_text_does(llm):
    texts = llm.generate(["ab", "cd"], raw=True, **GREEDY)
    tokens = np.array([each.prompt_token_ids for each in texts])
    assert ids(llm.generate(tokens, **GREEDY)) == ids(llm.generate(list(tokens), **GREEDY))
    assert ids(llm.generate(tokens, **GREEDY)) == ids(texts)
    assert llm.generate(tokens[1], **GREEDY).text == texts[1].text
    assert "".join(llm.stream(tokens[1], **GREEDY)) == texts[1].text


def test_several_chats_text_parts_and_own_options(llm):
    alone = [llm.chat(user("a"), **GREEDY), llm.generate("b", temperature=0, max_tokens=2)]
    chats = [user([{"type": "text", "text": "a"}]), {"messages": user("b"), "max_tokens": 2}]
    assert ids(llm.chat(iter(chats), **GREEDY)) == ids(alone)
    assert ids(llm.generate(["a", {"prompt": "b", "max_tokens": 2}], **GREEDY)) == ids(alone)


def test_a_role_of_the_templates_own_and_a_continued_message(llm):
    messages = [{"role": "ipython", "content": "3"}, {"role": "assistant", "content": "It is"}]
    found = llm.chat(messages, continue_final_message=True, **GREEDY)
    text = "<|im_start|>ipython\n3<|im_end|>\n<|im_start|>assistant\nIt is"
    assert ids([found]) == ids(llm.generate([text], raw=True, **GREEDY))


def test_a_messages_own_keys_reach_the_template_and_a_suffix_needs_no_prefix(tmp_path):
    template = "{% for m in messages %}{{ m.content }}{{ m.tools }}{{ m.prompt }}{% endfor %}"
    markers = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
    model = servers.family_model(tmp_path / "model", "qwen", template, markers)
    with spmd.LLM(model, device="cpu", batch=1) as llm:
        found = [llm.chat([user("a")[0] | {"tools": "b", "prompt": "c"}], **GREEDY)]
        found.append(llm.generate("", raw=True, suffix="d", **GREEDY))
        assert ids(found) == ids(
            llm.generate(["abc", "{}{}d{}".format(*markers)], raw=True, **GREEDY)
        )


def test_n_gives_the_answers_of_successive_seeds(llm):
    wanted = ids(llm.generate("a", seed=seed, max_tokens=9) for seed in (5, 6))
    assert wanted[0] != wanted[1]
    assert ids(llm.generate("a", n=2, seed=5, max_tokens=9)) == wanted
    assert [ids(each) for each in llm.generate(["a"], n=1, seed=5, max_tokens=9)] == [wanted[:1]]


def test_a_schema_and_a_tool_loop(llm):
    fits = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    jsonschema.validate(json.loads(llm.generate("a", response_format=fits, seed=1).text), SCHEMA)
    asked = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
    answer = llm.chat(user("a"), **asked)
    (call,) = answer.tool_calls
    assert (answer.finish_reason, call["function"]["name"]) == ("tool_calls", "weather")
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)
    result = {"role": "tool", "tool_call_id": call["id"], "content": "sunny"}
    after = llm.chat([*user("a"), answer.message, result], tools=TOOLS, **GREEDY)
    prompt = llm._engine.prompts.tokenizer.decode(after.prompt_token_ids)
    assert "</tool_call>" in prompt and "sunny" in prompt


def test_reasoning_is_set_apart_and_stays_in_the_text(llm):
    (x,) = llm._engine.prompts.tokenizer.encode("x", add_bos=False)
    answer = llm.generate("a", template_args={"think": True}, logit_bias={x: 100}, **GREEDY)
    assert (answer.text, answer.reasoning_content, answer.content) == ("x" * 6, "x" * 6, "")


@pytest.mark.parametrize(
    ("prompts", "options", "said"),
    [
        (None, {}, "NoneType"),
        (b"ab", {}, "bytes"),
        ([b"ab"], {}, "bytes"),
        (["a", None], {}, "either a prompt"),
        (["a", float("nan")], {}, "prompt"),
        ([1, 99999], {}, "99999"),
        ("a", {"max_tokens": 2.5}, "max_tokens"),
        ("a", {"n": 0}, r"\bn\b"),
        ("a", {"raw": True, "tools": TOOLS}, "no tools"),
        ([{"prompt": "a", "sead": 1}], {}, "sead"),
    ],
)
def test_a_mistake_is_named(llm, prompts, options, said):
    with pytest.raises(UserError, match=said):
        llm.generate(prompts, **options)
    assert not llm._engine.is_busy


def test_a_score_is_the_sum_of_what_generation_reports(llm):
    """The reference takes each token's logprob from a step that samples it."""
    prompt = "a long shared context " * 4
    found = llm.generate(prompt, raw=True, n=3, seed=1, max_tokens=5, logprobs=0, ignore_eos=True)
    wanted = [sum(token["logprob"] for token in each.logprobs) for each in found]
    endings = np.array([each.token_ids for each in found])
    assert llm.score(prompt, endings) == pytest.approx(wanted, abs=1e-3)
    assert llm.score([prompt] * 3, iter(endings)) == llm.score(prompt, endings)


def test_text_chats_and_tokens_score_alike(llm):
    encode = partial(llm._engine.prompts.encode, add_bos=False)
    plain, chat = (
        llm.generate("ab", raw=raw, max_tokens=1).prompt_token_ids for raw in (True, False)
    )
    wanted = llm.score([plain, chat], encode("cd"))
    assert llm.score(["ab", user("ab")], "cd") == wanted and wanted[0] != wanted[1]
    assert llm.score("ab", "cd", raw=False) == wanted[1]
    assert llm.score("ab", ["", "cd"]) == [0, wanted[0]]
    with pytest.raises(UserError, match="2 prompts and 3 continuations"):
        llm.score(["a", "b"], ["c", "d", "e"])


def test_long_work_shows_its_progress(llm, monkeypatch, capsys):
    monkeypatch.setattr("spmd.llm.PROGRESS_DELAY_S", 0)
    monkeypatch.setattr("spmd.llm.tqdm", partial(tqdm, disable=False))  # whatever TQDM_DISABLE is
    llm.generate(["a", "b"], use_tqdm=False, **GREEDY)
    assert not capsys.readouterr().err
    llm.generate(["a", "b"], **GREEDY)
    assert "2/2" in capsys.readouterr().err


def test_the_flags_ask_for_the_same(llm, model, tmp_path):
    def infer(*flags):
        flags = ("--model", model, "--device", "cpu", "--json", "--seed", 1, *flags)
        lines = jobs.run(jobs.python("-m", "spmd.infer", *flags)).stdout.splitlines()
        return list(map(json.loads, lines))

    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    (answer,) = infer(
        "--prompt", "a", "--tools", tmp_path / "tools.json", "--tool-choice", "weather"
    )
    jsonschema.validate(json.loads(answer["tool_calls"][0]["function"]["arguments"]), SCHEMA)
    answers = infer("--prompt-token-ids", "[70, 71]", "--schema", json.dumps(SCHEMA), "--n", 2)
    fits = {"type": "json_schema", "schema": SCHEMA}
    wanted = llm.generate([70, 71], response_format=fits, seed=1, n=2)
    assert [each["token_ids"] for each in answers] == [each.token_ids for each in wanted]
