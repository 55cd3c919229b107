"""Stop strings beside reasoning and special tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd.text.dialects import Thinking
from spmd.text.stream import MAX_PENDING, TextStream
from spmd.text.tokenizer import Tokenizer
from support import tiny

THINK = Thinking("<think>", "</think>", is_open=False)


def tokenizer_with(*specials):
    inner = tiny.byte_tokenizer()
    inner.add_special_tokens(list(specials))
    return Tokenizer(inner.to_str())


PLAIN, TAGGED = tokenizer_with(), tokenizer_with(*THINK[:2])


def streamed(tokenizer, text, stops, **options):
    stream, shown = TextStream(tokenizer, stops, **options), ""
    for id in tokenizer.encode(text):
        shown += "" if stream.stopped else stream.push(id)
    return shown + stream.finish(), stream.stopped


@given(
    st.text("ab\n", max_size=12),
    st.text("ab\n", max_size=12).map(str.lstrip),
    st.lists(st.text("ab\n<", min_size=1, max_size=3), min_size=1, max_size=2),
    st.booleans(),
)
def test_stop_strings_pass_over_reasoning(thought, answer, stops, is_open):
    thinking, before = THINK._replace(is_open=is_open), "\n<think>" * (not is_open)
    before += f"{thought}</think>\n\n"
    expected, stopped = streamed(PLAIN, answer, stops)
    whole = before + expected, stopped
    assert streamed(PLAIN, before + answer, stops, thinking=thinking) == whole
    assert streamed(TAGGED, before + answer, stops, thinking=thinking, markers=THINK[:2]) == whole
    hidden = whole[0].replace("<think>", "").replace("</think>", "")
    assert streamed(TAGGED, before + answer, stops, thinking=thinking) == (hidden, stopped)
    assert streamed(PLAIN, answer, stops, thinking=THINK) == (expected, stopped)


def test_the_end_of_reasoning_can_be_a_stop_string():
    assert streamed(PLAIN, "<think>a</think>b", ["</think>"], thinking=THINK) == ("<think>a", True)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|im_start|>", ("Done.\n", True)),
        ("\n<|im_start|>user", ("Done.", True)),
        ("<|im_start|>system", ("Done.\nuser: more", False)),
        ("start", ("Done.\nuser: more", False)),
    ],
)
def test_a_stop_string_matches_a_special_token_that_it_spells_out(stop, expected):
    assert streamed(PLAIN, "Done.\n<|im_start|>user: more", [stop]) == expected


# A special token, the first byte of a character, and an id that is not in the vocabulary.
@pytest.mark.parametrize("token", [PLAIN.id_of("<|im_start|>"), PLAIN.id_of("â"), 999])
def test_a_token_costs_the_same_after_a_long_run_of_tokens_without_text(token, monkeypatch):
    stream, lengths, decode = TextStream(PLAIN), [], PLAIN.decode
    monkeypatch.setattr(PLAIN, "decode", lambda ids: (lengths.append(len(ids)), decode(ids))[1])
    for _ in range(1000):
        stream.push(token)
    assert max(lengths, default=0) <= 2 * MAX_PENDING


def test_special_tokens_maps_ids_to_text_and_leaves_out_other_added_tokens():
    inner = tiny.byte_tokenizer()
    inner.add_tokens(["<tool_call>"])
    expected = {256: "<|endoftext|>", 257: "<|im_start|>", 258: "<|im_end|>"}
    assert Tokenizer(inner.to_str()).special_tokens == expected


def test_special_tokens_inside_a_character_do_not_break_it():
    first, second = PLAIN.encode("é")
    stream, ids = TextStream(PLAIN), [first, *[257] * 2 * MAX_PENDING, second]
    assert "".join(map(stream.push, ids)) == "é"
