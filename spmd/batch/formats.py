"""The two forms of a line and its result: our own, and OpenAI's Batch format."""

from dataclasses import replace
from typing import Any

import xxhash

from spmd.batch.requests_file import Line
from spmd.errors import UserError
from spmd.protocol import bodies
from spmd.protocol.errors import ApiError
from spmd.protocol.generation import Answer, Generation, GenerationRequest
from spmd.protocol.request_parser import ParsedRequest, RequestParser

Result = dict[str, Any]
CHAT_URL, TEXT_URL = "/v1/chat/completions", "/v1/completions"


def parse_line(line: Line, defaults: GenerationRequest, parser: RequestParser) -> ParsedRequest:
    if line.problem:
        raise UserError(line.problem)
    seed = defaults.sampling.seed
    if line.is_repeat and seed is not None:
        seed = xxhash.xxh3_64_intdigest(f"{seed} {line.key}".encode())
    seeded = replace(defaults, sampling=replace(defaults.sampling, seed=seed))
    if line.is_openai:
        return _parse_openai(line.fields, seeded, parser)
    return seeded.changed(line.fields).parse(parser)


def _parse_openai(
    fields: dict[str, Any], defaults: GenerationRequest, parser: RequestParser
) -> ParsedRequest:
    if unknown := fields.keys() - {"method", "url", "body"}:
        raise UserError(f"a line of OpenAI's has no field {min(unknown)!r:.60}")
    if fields.get("method", "POST") != "POST":
        raise UserError("its method must be POST")
    if (url := fields.get("url")) not in (CHAT_URL, TEXT_URL):
        raise UserError(f"its url must be {CHAT_URL} or {TEXT_URL}")
    if not isinstance(body := fields.get("body"), dict):
        raise UserError("its body must be an object")
    if body.get("seed") is None:
        body = body | {"seed": defaults.sampling.seed}
    if url == CHAT_URL:
        body = {"reasoning_effort": defaults.reasoning_effort} | body
        body = {"chat_template_kwargs": defaults.template_args} | body
        return parser.parse_chat(bodies.from_fields(body, bodies.ChatBody))
    return parser.parse_text(bodies.from_fields(body, bodies.TextBody))


def result_of(line: Line, generation: Generation) -> Result:
    """Returns the result of a generation that is done, or raises UserError if it failed."""
    if line.is_openai:
        model = line.fields["body"].get("model") or "spmd"
        return _openai_result(line, 200, generation.response(model), None)
    answers = generation.answers()
    choices = list(map(_choice, answers))
    result = {"id": line.id, **choices[0], "prompt_tokens": len(answers[0].prompt_token_ids)}
    result |= _given(prompt_logprobs=answers[0].prompt_logprobs, metadata=line.metadata)
    return result | ({"choices": choices} if len(choices) > 1 else {})


def failure_of(line: Line, error: UserError) -> Result:
    message = f"line {line.number}: {error}"
    if not line.is_openai:
        result = {"id": line.id, "error": message, "line": line.number}
        return result | _given(metadata=line.metadata)
    refusal = error if isinstance(error, ApiError) else ApiError(str(error))
    summary = {"code": refusal.code or "invalid_request", "message": message}
    return _openai_result(line, refusal.status, refusal.body, summary)


def count_tokens(result: Result) -> int:
    """Returns how many tokens were generated for it."""
    if "response" in result:
        return int(result["response"]["body"].get("usage", {}).get("completion_tokens", 0))
    return sum(len(each.get("token_ids", ())) for each in result.get("choices", [result]))


def _choice(answer: Answer) -> Result:
    choice: Result = {"text": answer.text, "finish_reason": answer.finish_reason}
    choice |= {"token_ids": answer.token_ids} | _given(logprobs=answer.logprobs or None)
    parts = _given(reasoning_content=answer.reasoning_content, tool_calls=answer.tool_calls)
    return choice | ({"content": answer.content} | parts if parts else {})


def _openai_result(line: Line, status: int, body: Result, error: Result | None) -> Result:
    response = {"status_code": status, "request_id": line.key, "body": body}
    result = {"id": f"batch_req_{line.key}", "custom_id": line.id, "response": response}
    return result | {"error": error} | _given(metadata=line.metadata)


def _given(**fields: object) -> Result:
    return {name: value for name, value in fields.items() if value is not None}
