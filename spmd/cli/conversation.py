"""The interactive part of `spmd.infer`: it reads prompts, and prints answers as they come."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from spmd.cli.display import describe_cost, say
from spmd.cli.terminal import Terminal
from spmd.distributed.shutdown import Shutdown
from spmd.engine.engine import Engine
from spmd.engine.request import Request
from spmd.errors import UserError
from spmd.executor.runner import RankReport, Runner
from spmd.protocol.generation import Answer, Generation, GenerationRequest, parser_for
from spmd.protocol.request_parser import RequestParser
from spmd.text.limits import MAX_CHARACTERS


@dataclass(frozen=True)
class Conversation:
    defaults: GenerationRequest
    as_json: bool
    stats: bool

    def run(self, runner: Runner, prompt: str | list[int] | None) -> None:
        """Answers `prompt`, or without one, chats on standard input."""
        engine = Engine(runner)
        if prompt is not None:
            self._answer(engine, parser_for(engine), replace(self.defaults, prompt=prompt))
            return
        if not self.defaults.raw:
            _ = engine.prompts.template  # fails before anything is typed
        with _line_reader(runner.world.shutdown) as readline:
            self._chat(engine, _typed_lines(readline))

    def _chat(self, engine: Engine, turns: Iterable[str]) -> None:
        parser, messages = parser_for(engine), list[dict[str, Any]]()
        for turn in turns:
            messages.append({"role": "user", "content": turn})
            if self.defaults.raw:
                request = replace(self.defaults, prompt=turn)
            else:
                request = replace(self.defaults, messages=messages)
            answer = self._answer(engine, parser, request)
            as_text = {"role": "assistant", "content": answer.text}
            messages.append(answer.message if request.tools else as_text)

    def _answer(self, engine: Engine, parser: RequestParser, asked: GenerationRequest) -> Answer:
        """Prints the first choice as it comes and then any others, and returns the first."""
        generation = Generation(engine, asked.parse(parser))
        self._show_tokens(engine, generation.requests[0])
        while not generation.is_done:
            engine.step()
        answers, reports = generation.answers(), engine.runner.report()
        steps = max(len(answer.token_ids) for answer in answers) - 1
        for n, answer in enumerate(answers):
            if n and not (self.as_json or self.stats):
                print(f"\n{answer.text}", end="")
            self._finish(engine.runner, answer, reports, steps)
        return answers[0]

    def _show_tokens(self, engine: Engine, request: Request) -> None:
        worker, shown = engine.runner.worker, 0
        before = worker.total
        while not request.completion:
            tokens = engine.step().get(request)
            if request.error:
                raise UserError(request.error)
            if not tokens:
                continue
            cost, before = worker.total.since(before).per(len(tokens)), worker.total
            if not shown:
                engine.runner.report()  # so that the next one covers decoding alone
            for token in tokens:
                shown += 1
                if self.stats:
                    via = f"  via {', '.join(worker.paths)}" if worker.paths else ""
                    say(f"token {shown:4}  {describe_cost(cost)}{via}  {token.text!r}")
                elif not self.as_json:
                    print(token.text, end="", flush=True)

    def _finish(self, runner: Runner, done: Answer, reports: list[RankReport], steps: int) -> None:
        costs = [report.cost.per(steps) for report in reports]
        if self.as_json:
            ranks = [
                info._asdict() | {"peak_rss_bytes": report.peak_rss_bytes} | cost._asdict()
                for info, report, cost in zip(runner.ranks, reports, costs, strict=True)
            ]
            print(json.dumps(vars(done) | {"ranks": ranks}), flush=True)
        else:  # --stats held the text back, so that its lines would not break it up
            print(done.text if self.stats else "", flush=True)
        if len(done.prompt_token_ids) + len(done.token_ids) == runner.context:
            say(f"The context of {runner.context} tokens is full.")
        if self.stats:
            for rank, cost in enumerate(costs):
                say(f"rank  {rank:4}  {describe_cost(cost)}  per decoded token")
            for stage in runner.plan.stages:
                for line in runner.ranks[stage.ranks[0]].paths:
                    say(line)
            drafted = (
                f"; {done.drafted_tokens} of {len(done.token_ids)} tokens were accepted drafts"
            )
            rates = f"prefill {done.prefill_tok_s:.1f}, decode {done.decode_tok_s:.1f}"
            say(f"tokens/s: {rates}{drafted * runner.speculates}")


@contextmanager
def _line_reader(shutdown: Shutdown) -> Iterator[Callable[[], str]]:
    """Yields a function that reads a line of standard input, and restores a terminal on exit."""
    if terminal := Terminal.find():
        shutdown.hooks.insert(0, lambda _: terminal.restore())
        try:
            terminal.take_over()
            yield terminal.readline
        finally:
            terminal.restore()
    else:
        with open(0, encoding="utf-8-sig", errors="surrogateescape", closefd=False) as lines:
            yield lambda: lines.readline(MAX_CHARACTERS + 2)


def _typed_lines(readline: Callable[[], str]) -> Iterator[str]:
    say("Type a message and press Enter. Ctrl-D ends the chat.")
    while True:
        say("> ", end="")
        if not (line := readline()):
            say("\nspmd: chat ended")  # by Ctrl-D, or by Ctrl-C, on which mpirun closes it
            return
        if line.strip():
            yield line.removesuffix("\n")
