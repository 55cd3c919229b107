"""Parsing answers in pieces, and the chat templates that models are published with."""

from itertools import accumulate, cycle, pairwise, takewhile

from spmd.text import dialects as d
from spmd.text.answer_parser import AnswerParser
from support import jobs

XML_DIALECTS = {
    "qwen": d.QWEN_XML,
    "glm-4.5": d.GLM_4_5,
    "glm-4.7": d.GLM_4_7,
    "minimax": d.MINIMAX,
    "deepseek-v3.2": d.DEEPSEEK_V3_2,
    "deepseek-v4": d.DEEPSEEK_V4,
}


def parse(text, thinking, dialect, *sizes, tools=None):
    """The reasoning, the content, and each call's name and arguments."""
    parser, found = AnswerParser(thinking, dialect, tools or {"f": {}, "g": {}}), ["", "", []]
    cuts = [*takewhile(lambda at: at < len(text), accumulate(cycle(sizes), initial=0)), len(text)]
    parts = [part for start, stop in pairwise(cuts) for part in parser.feed(text[start:stop])]
    for kind, piece in [*parts, *parser.feed("", is_final=True)]:
        if kind == "call":
            found[2].append([piece, ""])
        elif kind == "arguments":
            found[2][-1][1] += piece
        else:
            found[kind == "content"] += piece
    assert parser.calls == len(found[2])
    return found


def xml(dialect, *calls):
    """Calls in XML, each a name and its values as text. Bytes are tagged as not being a string."""
    tags = dialect.tags

    def parameter(key, value):
        opener = tags.value if isinstance(value, str) else tags.json_value or tags.value
        text = value if isinstance(value, str) else value.decode()
        return f"{tags.key}{key}{opener}{tags.padding}{text}{tags.padding}{tags.closer}{tags.gap}"

    return dialect.write(
        [(name, "".join(parameter(*each) for each in values.items())) for name, values in calls]
    )


def published_template(name):
    path = jobs.PEERS / "llama.cpp" / "models" / "templates" / f"{name}.jinja"
    if not path.exists():
        jobs.lacks("benchmarks/tools/fetch-llama-cpp, for its templates")
    return path.read_text()
