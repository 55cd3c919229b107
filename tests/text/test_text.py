import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers, processors

from spmd.errors import UserError
from spmd.text.stream import TextStream
from spmd.text.template import ChatTemplate, join_templates
from spmd.text.tokenizer import Tokenizer
from support import jobs, tiny


def sentencepiece_style():
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        "a",
        "b",
        "▁a",
    ]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    made = tokenizers.Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    made.add_special_tokens(pieces[:3])
    made.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return made


BYTES, PIECES = Tokenizer(tiny.byte_tokenizer().to_str()), Tokenizer(sentencepiece_style().to_str())
texts = st.text("ab é日🙂\n", max_size=30)
CHAT = [
    {"role": role, "content": role[0].upper()} for role in ("system", "user", "assistant", "user")
]


def streamed(tokenizer, ids, stops=(), context=()):
    stream, pieces = TextStream(tokenizer, stops, context), []
    for id in ids:
        if not stream.stopped:
            pieces.append(stream.push(id))
    return [*pieces, stream.finish()]


@given(st.sampled_from([BYTES, PIECES]), texts, st.integers(0, 100))
def test_streaming_never_splits_a_character(tokenizer, text, cut):
    ids = tokenizer.encode(text)
    assert "".join(streamed(tokenizer, ids)) == tokenizer.decode(ids)
    assert tokenizer.decode(ids).startswith("".join(streamed(tokenizer, ids[:cut])))


@given(texts, st.lists(st.text("ab🙂", min_size=1, max_size=3), max_size=2))
def test_text_ends_before_the_first_stop_string_to_be_completed(text, stops):
    seen = next((text[:n] for n in range(len(text)) if any(s in text[:n] for s in stops)), text)
    end = min([seen.index(stop) for stop in stops if stop in seen], default=len(text))
    assert "".join(streamed(BYTES, BYTES.encode(text), stops)) == text[:end]


def test_a_continuation_keeps_its_first_space():
    ids = PIECES.encode("b a")
    assert "".join(streamed(PIECES, ids[-1:], context=ids[:-1])) == " a"


@given(st.lists(st.sampled_from([*tiny.SPECIALS, "<|im_", "end|>", "a", "\n"])).map("".join))
def test_special_token_strings_in_a_message_stay_text(content):
    template = ChatTemplate(tiny.TEMPLATE, {})
    ids = encode_chat(BYTES, template, content)
    assert [id for id in ids if id >= 256] == [257, 258, 257]
    assert BYTES.decode(ids) == f"user\n{content}\nassistant\n"


def test_shielding_a_message_changes_no_other_token():
    template = ChatTemplate("{{ bos_token }}a {{ messages[0].content }}</s>a", {"bos_token": "<s>"})
    plain, shielded = (encode_chat(PIECES, template, text) for text in ("<t>", "<s>"))
    assert shielded == [3 + ord("s") if id == 3 + ord("t") else id for id in plain]
    assert shielded.count(1) == 1


def test_raw_text_gets_one_bos():
    assert PIECES.encode("a").count(1) == PIECES.encode("<s>a").count(1) == 1
    assert len(BYTES.encode("a")) == 1


@pytest.mark.parametrize("start", ["", "<s>"])
@pytest.mark.parametrize("content", ["a", "<s>"])
def test_a_chat_gets_one_bos_whether_or_not_its_template_writes_it(start, content):
    template = ChatTemplate(start + "{{ messages[0].content }}", {})
    ids = encode_chat(PIECES, template, content)
    assert (ids[0], ids.count(1)) == (1, 1)


def test_templates_get_what_transformers_gives_them():
    source = "{% generation %}{{ x | tojson }}{% endgeneration %}{{ strftime_now('%%') }}"
    assert ChatTemplate(source, {"x": {"é": "<"}}).render([], {}) == '{"é": "<"}%'


@pytest.mark.parametrize(
    "source", ["{{ raise_exception('no') }}", "{{ messages.__class__.__mro__ }}", "{% if %}"]
)
def test_a_failing_or_prying_template_gives_a_message(source):
    with pytest.raises(UserError, match="chat template"):
        ChatTemplate(source, {}).render([], {})


def test_tools_and_documents_are_none_unless_given():
    template = ChatTemplate("{{ tools is none }} {{ documents is none }}", {})
    assert template.render([], {}) == "True True"
    assert template.render([], {"tools": []}) == "False True"


def test_tojson_takes_its_arguments_in_transformers_order():
    template = ChatTemplate("{{ ['é'] | tojson(true, 1) }}", {})
    assert template.render([], {}) == '[\n "\\u00e9"\n]'


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mistral-v1", "<s> [INST] S\n\nU [/INST] A</s> [INST] U [/INST]"),
        ("mistral-v3", "<s>[INST] U[/INST] A</s>[INST] S\n\nU[/INST]"),
        ("mistral-v3-tekken", "<s>[INST]U[/INST]A</s>[INST]S\n\nU[/INST]"),
        ("mistral-v7", "<s>[SYSTEM_PROMPT] S[/SYSTEM_PROMPT][INST] U[/INST] A</s>[INST] U[/INST]"),
        (
            "mistral-v7-tekken",
            "<s>[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]A</s>[INST]U[/INST]",
        ),
        ("ChatML\r\n", ChatTemplate(tiny.TEMPLATE, {}).render(CHAT, {})),
    ],
)
def test_a_template_that_is_only_a_name_gives_that_format(name, expected):
    assert (
        ChatTemplate(name, {"bos_token": "<s>", "eos_token": "</s>"}).render(CHAT, {}) == expected
    )


def test_an_unknown_template_name_is_refused():
    with pytest.raises(UserError, match=r"only the name 'orion'.*--raw"):
        ChatTemplate("orion", {})


def test_joining_published_templates_changes_none_of_their_output():
    folder = jobs.PEERS / "llama.cpp/models/templates"
    if not folder.exists():
        jobs.lacks("llama.cpp's source; run benchmarks/tools/fetch-llama-cpp")
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "X"}}}
    function = {"name": "f", "description": "F", "parameters": parameters}
    tools, named = {"tools": [{"type": "function", "function": function}]}, {"bos_token": "<s>"}
    sources = {
        "default": (folder / "Qwen-Qwen3-0.6B.jinja").read_text(),
        "tool_use": (folder / "NousResearch-Hermes-3-Llama-3.1-8B-tool_use.jinja").read_text(),
    }
    joined = ChatTemplate(join_templates(sources), named)
    for source, extra in zip(sources.values(), ({}, tools), strict=True):
        assert joined.render(CHAT, extra) == ChatTemplate(source, named).render(CHAT, extra)


def encode_chat(tokenizer, template, content):
    messages = tokenizer.hide([{"role": "user", "content": content}])
    return tokenizer.encode_chat(template.render(messages, {}))
