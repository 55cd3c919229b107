"""The interactive part of `spmd.infer`: it reads prompts, and prints answers as they come."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from spmd.cli.display import describe_cost, say
from spmd.cli.terminal import Terminal
from spmd.distributed.shutdown import Shutdown
from spmd.engine.engine import Engine
from spmd.engine.request import Completion, Request
from spmd.errors import UserError
from spmd.executor.runner import RankReport, Runner
from spmd.protocol.generation import Generation, GenerationRequest, parser_for
from spmd.text.limits import MAX_CHARACTERS


@dataclass(frozen=True)
class Conversation:
    defaults: GenerationRequest
    as_json: bool
    stats: bool

    def run(self, runner: Runner, prompt: str | None) -> None:
        """Answers `prompt`, or without one, chats on standard input."""
        engine = Engine(runner)
        if not self.defaults.raw:
            _ = engine.prompts.template  # fails before anything is typed
        if prompt is not None:
            self._answer_all(engine, [prompt])
            return
        with _line_reader(runner.world.shutdown) as readline:
            self._answer_all(engine, _typed_lines(readline))

    def _answer_all(self, engine: Engine, turns: Iterable[str]) -> None:
        runner, messages = engine.runner, list[dict[str, str]]()
        for turn in turns:
            messages.append({"role": "user", "content": turn})
            if self.defaults.raw:
                request = replace(self.defaults, prompt=turn)
            else:
                request = replace(self.defaults, messages=messages)
            generation = Generation(engine, request.parse(parser_for(engine)))
            completion = self._answer(engine, generation.requests[0])
            messages.append({"role": "assistant", "content": completion.text})
            self._finish(runner, completion, runner.report())

    def _answer(self, engine: Engine, request: Request) -> Completion:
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
        return request.completion

    def _finish(self, runner: Runner, done: Completion, reports: list[RankReport]) -> None:
        costs = [report.cost.per(len(done.token_ids) - 1) for report in reports]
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
