"""Builds the responses of OpenAI's completions and chat completions, streamed or not."""

import secrets
import time
from typing import Any

import msgspec

from spmd.protocol.bodies import TextBody
from spmd.protocol.errors import ApiError
from spmd.protocol.logprobs import LogprobsWriter, text_offsets
from spmd.protocol.outputs import FinishInfo, RequestOutput
from spmd.protocol.request_parser import ChoiceRequest, ParsedRequest
from spmd.sampling.sampler import Sample
from spmd.text.answer_parser import AnswerParser, Part

type Json = dict[str, Any]


class ResponseBuilder:
    def __init__(self, parsed: ParsedRequest, model: str) -> None:
        self._parsed, self._is_chat = parsed, bool(parsed.parser)
        self._parsers = [parsed.parser() for _ in parsed.choices if parsed.parser]
        self._offsets: dict[int, int] = {}  # the length of each choice's text so far
        self._done: dict[int, FinishInfo] = {}
        self._logprobs = LogprobsWriter(parsed.token_bytes) if parsed.token_bytes else None
        id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._common_fields = {"id": id, "created": int(time.time()), "model": model}

    @property
    def is_done(self) -> bool:
        return len(self._done) == len(self._parsed.choices)

    def events(self, outputs: dict[int, RequestOutput]) -> bytes:
        chunks = [self._object([choice]) for choice in self._choices(outputs)]
        options = self._parsed.body.stream_options
        if self.is_done and options and options.include_usage:
            chunks.append(self._object([]) | {"usage": self._usage()})
        return b"".join(map(server_sent_event, chunks)) + b"data: [DONE]\n\n" * self.is_done

    def error_event(self, error: ApiError) -> bytes:
        return server_sent_event(error.body)

    def response(self, outputs: dict[int, RequestOutput]) -> Json:
        """Returns the response to a request that is not streamed."""
        choices = self._choices(outputs)
        for choice in choices if self._is_chat else ():
            choice["message"] = message = {"content": None} | choice.pop("delta")
            for call in message.get("tool_calls", ()):
                del call["index"]
            if "tool_calls" not in message:
                message["content"] = message["content"] or ""
        kind = "chat.completion" if self._is_chat else "text_completion"
        response = self._object(choices) | {"object": kind, "usage": self._usage()}
        for choice in choices if self._is_chat else ():  # vLLM has a chat's beside its choices
            if "prompt_logprobs" in choice:
                response["prompt_logprobs"] = choice.pop("prompt_logprobs")
        return response

    def _object(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return {**self._common_fields, "object": kind, "choices": choices}

    def _choices(self, outputs: dict[int, RequestOutput]) -> list[Json]:
        return [choice for n, each in outputs.items() if (choice := self._choice(n, each))]

    def _choice(self, n: int, output: RequestOutput) -> Json | None:
        """Returns choice `n`'s part of a chunk, or None if it has nothing new to send."""
        requested, is_first, done = self._parsed.choices[n], n not in self._offsets, output.finish
        requested.check_grammar()
        text, offset = output.text.decode(), self._offsets.get(n, len(requested.echo))
        self._offsets[n] = offset + len(text)
        finish = done.reason if done else None
        if done:
            self._done[n] = done
        logprobs = self._logprobs_of(requested, output, offset, is_first)
        choice: Json = {"index": n, "logprobs": logprobs, "finish_reason": finish}
        if self._logprobs and is_first and self._parsed.body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._logprobs.for_prompt(output.prompt_logprobs)
        if not self._is_chat:
            choice["text"] = content = requested.echo * is_first + text
            return choice if content or done or logprobs or "prompt_logprobs" in choice else None
        parser = self._parsers[n]
        delta = ({"role": "assistant"} if is_first else {}) | _delta(parser, text, bool(done))
        if finish == "stop" and parser.calls and not parser.is_in_call:
            choice["finish_reason"] = "tool_calls"
        return choice | {"delta": delta} if delta or done or logprobs else None

    def _logprobs_of(
        self, requested: ChoiceRequest, output: RequestOutput, offset: int, is_first: bool
    ) -> Json | None:
        if not self._logprobs or requested.sampling.logprobs is None:
            return None
        body = self._parsed.body
        echoes = isinstance(body, TextBody) and body.echo
        # lm-evaluation-harness drops the last entry after an echo, so a stop token must have one.
        tokens = [token for token in output.tokens if echoes or not token.is_stop]
        if self._is_chat:
            return self._logprobs.for_chat(tokens)
        samples, offsets = [each.sample for each in tokens], text_offsets(tokens, offset)
        if echoes and is_first:
            samples = [Sample(requested.prompt[0]), *output.prompt_logprobs, *samples]
            offsets = self._logprobs.offsets_in(requested.echo, requested.prompt) + offsets
        return self._logprobs.for_completion(samples, offsets)

    def _usage(self) -> Json:
        """Returns the token counts. A prompt counts once, however many choices it has."""
        firsts = [done for n, done in self._done.items() if n % self._parsed.body.n == 0]
        prompt = sum(done.prompt_tokens for done in firsts)
        completion = sum(done.completion_tokens for done in self._done.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(done.cached_tokens for done in firsts)},
        }


def server_sent_event(value: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


def _delta(parser: AnswerParser, text: str, is_final: bool) -> Json:
    delta: Json = {}
    index = parser.calls - 1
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
