"""Scores continuations, by asking for the prompt logprobs of each after its prompt."""

from spmd.config import SamplingSettings
from spmd.engine.engine import Engine
from spmd.errors import UserError
from spmd.protocol.arguments import Fields, Inputs
from spmd.protocol.generation import Generation, GenerationRequest
from spmd.protocol.request_parser import RequestParser

SCORE_ONLY = SamplingSettings(max_tokens=0, prompt_logprobs=0, temperature=0)


def paired(prompts: Inputs, continuations: Inputs) -> list[tuple[Fields, Fields]]:
    """Pairs them in order. A single one goes with each of the others."""
    left = prompts.each * (len(continuations.each) if prompts.is_single else 1)
    right = continuations.each * (len(left) if continuations.is_single else 1)
    if len(left) != len(right):
        raise UserError(f"there are {len(left)} prompts and {len(right)} continuations")
    return list(zip(left, right, strict=True))


def start_scoring(
    engine: Engine, parser: RequestParser, asked: GenerationRequest, continuation: Fields
) -> Generation:
    ending = GenerationRequest().changed(continuation).prompt
    if ending is None:
        raise UserError("a continuation is text or token ids")
    context = asked.parse(parser).choices[0].prompt
    tokens, first_scored = _joined(engine, asked, context, ending)
    parsed = GenerationRequest(prompt=tokens, sampling=SCORE_ONLY).parse(parser)
    return Generation(engine, parsed, first_scored)


def total_logprob(generation: Generation) -> float:
    (answer,) = generation.answers()
    return float(sum(each["logprob"] for each in answer.prompt_logprobs or () if each))


def _joined(
    engine: Engine, asked: GenerationRequest, context: list[int], ending: str | list[int]
) -> tuple[list[int], int]:
    """Returns all the tokens, and the position of the continuation's first."""
    if isinstance(ending, list):
        return context + ending, len(context)
    if asked.raw and isinstance(asked.prompt, str):
        # Tokenised as one text. A token that spans both counts as the continuation's.
        whole = engine.prompts.encode(asked.prompt + ending)
        differing = (n for n, (a, b) in enumerate(zip(context, whole, strict=False)) if a != b)
        if shared := next(differing, len(context)):  # nothing can score a text's first token
            return whole, shared
    return context + engine.prompts.encode(ending, add_bos=False), len(context)
