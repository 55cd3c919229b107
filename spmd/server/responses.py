"""From the engine's news to OpenAI's objects. A whole reply is its chunks, joined."""

import secrets
import time
from typing import Any

from spmd.server.async_engine import Finish, RequestOutput
from spmd.server.errors import ApiError
from spmd.server.logprobs import LogprobsWriter
from spmd.server.request_parser import ParsedRequest
from spmd.text.answer_parser import AnswerParser, Part

Json = dict[str, Any]


class ResponseBuilder:
    def __init__(self, order: ParsedRequest, model: str) -> None:
        self._order, self._is_chat = order, bool(order.parser)
        self._parsers = [order.parser() for _ in order.choices if order.parser]
        self._offsets: dict[int, int] = {}  # of each choice that has begun: its text's length
        self._done: dict[int, Finish] = {}
        self._logprobs = LogprobsWriter(order.token_bytes) if order.token_bytes else None
        id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": id, "created": int(time.time()), "model": model}

    @property
    def is_done(self) -> bool:
        return len(self._done) == len(self._order.choices)

    def chunks(self, news: dict[int, RequestOutput]) -> list[Json]:
        chunks = [self._object([choice]) for choice in self._choices(news)]
        options = self._order.body.stream_options
        if self.is_done and options and options.include_usage:
            chunks.append(self._object([]) | {"usage": self._usage()})
        return chunks

    def whole(self, news: dict[int, RequestOutput]) -> Json:
        choices = self._choices(news)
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

    def _choices(self, news: dict[int, RequestOutput]) -> list[Json]:
        return [choice for n, each in news.items() if (choice := self._choice(n, each))]

    def _choice(self, n: int, news: RequestOutput) -> Json | None:
        asked, is_first, done = self._order.choices[n], n not in self._offsets, news.finish
        if asked.grammar and asked.grammar.problem:
            raise ApiError(asked.grammar.problem)
        text, offset = news.text.decode(), self._offsets.get(n, len(asked.echo))
        self._offsets[n] = offset + len(text)
        finish = done.reason if done else None
        if done:
            self._done[n] = done
        pieces, logprobs = [piece for piece in news.pieces if not piece.is_stop], None
        if self._logprobs and self._is_chat:
            logprobs = self._logprobs.for_chat(pieces)
        elif self._logprobs:
            logprobs = self._logprobs.for_completion(pieces, offset)
        choice = {"index": n, "logprobs": logprobs, "finish_reason": finish}
        if not self._is_chat:
            choice["text"] = content = asked.echo * is_first + text
            return choice if content or done or logprobs else None
        parser = self._parsers[n]
        delta = ({"role": "assistant"} if is_first else {}) | _delta(parser, text, bool(done))
        if finish == "stop" and parser.calls:
            choice["finish_reason"] = "tool_calls"
        return choice | {"delta": delta} if delta or done or logprobs else None

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [done for n, done in self._done.items() if n % self._order.body.n == 0]
        prompt = sum(done.prompt_tokens for done in firsts)
        answer = sum(done.answer_tokens for done in self._done.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": answer,
            "total_tokens": prompt + answer,
            "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
        }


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
