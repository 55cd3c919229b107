"""An answer, as the events and the response of OpenAI's Responses API."""

import time
from itertools import count

from spmd.protocol.blocks import Block, BlockBuilder
from spmd.protocol.completions import Json
from spmd.protocol.errors import ApiError
from spmd.protocol.openai_responses.request import ResponsesBody
from spmd.protocol.request_parser import ParsedRequest
from spmd.text.tokenizer import Tokenizer

# The prefix of an item's id, and the name of its text's events.
KINDS = {
    "content": ("msg", "output_text"),
    "reasoning": ("rs", "reasoning_text"),
    "call": ("fc", "function_call_arguments"),
}
ECHOED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "tool_choice",
    "tools",
    "top_p",
)


class ResponsesBuilder(BlockBuilder):
    def __init__(
        self, body: ResponsesBody, parsed: ParsedRequest, model: str, tokenizer: Tokenizer
    ) -> None:
        super().__init__(parsed, model)
        self._body, self._functions, self._tokenizer = body, body.functions(), tokenizer
        self._created, self._numbers = int(time.time()), count()

    def _encode(self, event: Json) -> bytes:
        own = {"type": f"response.{event['type']}", "sequence_number": next(self._numbers)}
        return super()._encode(event | own)

    def _begin(self) -> list[Json]:
        return [{"type": each, "response": self._response()} for each in ("created", "in_progress")]

    def _start(self, block: Block) -> list[Json]:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return [_event("output_item.added", block, item=item)]
        added = _event("output_item.added", block, item=item | {"content": []})
        return [added, _event("content_part.added", block, part=_part(block))]

    def _delta(self, block: Block, text: str) -> Json:
        return _event(f"{KINDS[block.kind][1]}.delta", block, delta=text, logprobs=[])

    def _stop(self, block: Block) -> list[Json]:
        name, item = f"{KINDS[block.kind][1]}.done", self._item(block)
        last = _event("output_item.done", block, item=item)
        if block.kind == "call":
            return [_event(name, block, name=item["name"], arguments=block.text), last]
        text = _event(name, block, text=block.text, logprobs=[])
        return [text, _event("content_part.done", block, part=_part(block)), last]

    def _end(self) -> list[Json]:
        return [{"type": self._status, "response": self._response()}]

    def _failed(self, error: ApiError) -> Json:
        fields = {"code": error.code or "server_error", "message": str(error)}
        failure = {"status": "failed", "error": fields}
        return {"type": "failed", "response": self._response() | failure}

    @property
    def _status(self) -> str:
        if not self._done:
            return "in_progress"
        return "incomplete" if self._done.reason == "length" else "completed"

    def _response(self) -> Json:
        is_cut = self._status == "incomplete"
        return {name: getattr(self._body, name) for name in ECHOED} | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "store": False,
            "output": list(map(self._item, self._blocks)),
            "usage": self._usage(),
        }

    def _item(self, block: Block) -> Json:
        is_cut = self._status == "incomplete" and block is self._blocks[-1]
        item = {"id": _item_id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        tool, namespace = self._functions.get(block.name, (block, None))
        call = {"type": "function_call", "call_id": f"call_{block.id}", "name": tool.name}
        return item | call | {"arguments": block.text, "namespace": namespace}

    def _usage(self) -> Json | None:
        if not (done := self._done):
            return None
        thoughts = (block.text for block in self._blocks if block.kind == "reasoning")
        reasoning = sum(len(self._tokenizer.encode(text, False)) for text in thoughts)
        return {
            "input_tokens": done.prompt_tokens,
            "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": done.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoning, done.completion_tokens)},
            "total_tokens": done.prompt_tokens + done.completion_tokens,
        }


def _item_id(block: Block) -> str:
    return f"{KINDS[block.kind][0]}_{block.id}"


def _part(block: Block) -> Json:
    part: Json = {"type": KINDS[block.kind][1], "text": block.text}
    return part | {"annotations": []} if block.kind == "content" else part


def _event(kind: str, block: Block, **fields: object) -> Json:
    place = {"item_id": _item_id(block), "output_index": block.index, "content_index": 0}
    return {"type": kind, **place, **fields}
