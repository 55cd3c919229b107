"""From the engine's news to OpenAI's objects. A whole reply is its chunks, joined."""

import secrets
import time
from typing import Any

from spmd.generation.request import Completion, Piece
from spmd.io.text.answer_parser import AnswerParser, Part
from spmd.server.bridge import News
from spmd.server.errors import ApiError
from spmd.server.orders import Order

Json = dict[str, Any]


class Reply:
    def __init__(self, order: Order, model: str) -> None:
        self._order, self._is_chat = order, bool(order.parser)
        self._parsers = [order.parser() for _ in order.choices if order.parser]
        self._offsets: dict[int, int] = {}  # of each choice that has begun: its text's length
        self._done: dict[int, Completion] = {}
        id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": id, "created": int(time.time()), "model": model}

    @property
    def is_done(self) -> bool:
        return len(self._done) == len(self._order.choices)

    def chunks(self, news: list[News]) -> list[Json]:
        chunks = [
            self._object([choice]) for each in _merged(news) if (choice := self._choice(each))
        ]
        options = self._order.body.stream_options
        if self.is_done and options and options.include_usage:
            chunks.append(self._object([]) | {"usage": self._usage()})
        return chunks

    def whole(self, news: list[News]) -> Json:
        choices = [choice for each in _merged(news) if (choice := self._choice(each))]
        for choice in choices if self._is_chat else ():
            choice["message"] = message = {"content": None} | choice.pop("delta")
            for call in message.get("tool_calls", ()):
                del call["index"]
            if "tool_calls" not in message:
                message["content"] = message["content"] or ""
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._object(choices) | {"object": kind, "usage": self._usage()}

    def _object(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices}

    def _choice(self, news: News) -> Json | None:
        n, pieces, done = news
        asked, is_first = self._order.choices[n], n not in self._offsets
        if asked.grammar and asked.grammar.problem:
            raise ApiError(asked.grammar.problem)
        text, offset = (
            "".join(piece.text for piece in pieces),
            self._offsets.get(n, len(asked.echo)),
        )
        self._offsets[n] = offset + len(text)
        finish: str | None = done.finish_reason if done else None
        if done:
            self._done[n] = done
        logprobs = self._logprobs([piece for piece in pieces if not piece.is_stop], offset)
        choice = {"index": n, "logprobs": logprobs, "finish_reason": finish}
        if not self._is_chat:
            choice["text"] = content = asked.echo * is_first + text
            return choice if content or done or logprobs else None
        parser = self._parsers[n]
        delta = ({"role": "assistant"} if is_first else {}) | _delta(parser, text, bool(done))
        if finish == "stop" and parser.calls:
            choice["finish_reason"] = "tool_calls"
        return choice | {"delta": delta} if delta or done or logprobs else None

    def _logprobs(self, pieces: list[Piece], offset: int) -> Json | None:
        if not (token_bytes := self._order.token_bytes):
            return None

        def entry(token: int, logprob: float | None) -> Json:
            raw = token_bytes(token)
            return {"token": raw.decode(errors="replace"), "logprob": logprob, "bytes": list(raw)}

        content = [
            entry(p.token, p.logprob) | {"top_logprobs": [entry(*each) for each in p.likeliest]}
            for p in pieces
        ]
        if self._is_chat:
            return {"content": content}
        offsets = []
        for piece in pieces:
            offsets.append(offset)
            offset += len(piece.text)
        return {
            "tokens": [each["token"] for each in content],
            "token_logprobs": [each["logprob"] for each in content],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in each["top_logprobs"]} for each in content
            ],
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [done for n, done in self._done.items() if n % self._order.body.n == 0]
        prompt = sum(len(done.prompt_token_ids) for done in firsts)
        answer = sum(len(done.token_ids) for done in self._done.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
        }


def _merged(news: list[News]) -> list[News]:
    """One for each choice."""
    merged: dict[int, News] = {}
    for n, pieces, done in news:
        earlier = merged[n].pieces if n in merged else []
        earlier += pieces
        merged[n] = News(n, earlier, done)
    return [merged[n] for n in sorted(merged)]


def _delta(parser: AnswerParser, text: str, is_final: bool) -> Json:
    delta, index = Json(), parser.calls - 1
    part: Part
    for part in parser.feed(text, is_final):
        if part.kind in ("content", "reasoning"):
            key = "content" if part.kind == "content" else "reasoning_content"
            delta[key] = delta.get(key, "") + part.text
            continue
        calls = delta.setdefault("tool_calls", [])
        if part.kind == "call":
            index, function = index + 1, {"name": part.text, "arguments": ""}
            id = f"call_{secrets.token_hex(12)}"
            calls.append({"index": index, "id": id, "type": "function", "function": function})
        elif calls:
            calls[-1]["function"]["arguments"] += part.text
        else:
            calls.append({"index": index, "function": {"arguments": part.text}})
    return delta
