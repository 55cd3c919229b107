"""An answer, as the events and the response of Anthropic's Messages API."""

from contextlib import suppress

import msgspec

from spmd.protocol.blocks import Block, BlockBuilder
from spmd.protocol.completions import Json
from spmd.protocol.errors import ApiError

DELTAS = {  # the type of a block's deltas, and their field
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def anthropic_error(error: ApiError) -> Json:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    # Agents look for these words, and then shorten the chat.
    start = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    fields = {"type": ERROR_TYPES.get(error.status, usual), "message": f"{start}{error}"}
    return {"type": "error", "error": fields}


class MessagesBuilder(BlockBuilder):
    def _begin(self) -> list[Json]:
        return [{"type": "message_start", "message": self._response()}]

    def _start(self, block: Block) -> list[Json]:
        content = _content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _delta(self, block: Block, text: str) -> Json:
        kind, key = DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return {"type": "content_block_delta", "index": block.index, "delta": delta}

    def _stop(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def _end(self) -> list[Json]:
        last = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return [last, {"type": "message_stop"}]

    def _failed(self, error: ApiError) -> Json:
        return anthropic_error(error)

    def _response(self) -> Json:
        head = {"id": f"msg_{self._id}", "type": "message", "role": "assistant"}
        content = list(map(_content, self._blocks))
        body = {"model": self._model, "content": content, "usage": self._usage()}
        return head | body | self._ending()

    def _ending(self) -> Json:
        reason, stop = None, self._done and self._done.stop_string
        if self._done and self._done.reason == "length":
            reason = "max_tokens"
        elif self._done:
            has_called = self._parser.calls and not self._parser.is_in_call
            reason = "stop_sequence" if stop else "tool_use" if has_called else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """Cached tokens are not among the input tokens. Their count is known only at the end."""
        cached = self._done.cached_tokens if self._done else 0
        return {
            "input_tokens": len(self._choice.prompt) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._done.completion_tokens if self._done else 0,
        }


def _content(block: Block) -> Json:
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments: Json = {}
    with suppress(msgspec.DecodeError, RecursionError):  # the call may have been cut short
        arguments = msgspec.json.decode(block.text, type=dict)
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}
