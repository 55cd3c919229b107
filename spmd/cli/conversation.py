"""The terminal side of `spmd.infer`: prompts in, answers out."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from spmd.cli.display import describe_cost, say
from spmd.cli.prompt import MOST_CHARACTERS, PromptSettings, check_text
from spmd.engine.generator import Completion, Generator, Piece
from spmd.engine.runner import Runner
from spmd.engine.settings import SamplingSettings


@dataclass(frozen=True)
class Conversation:
    prompts: PromptSettings
    sampling: SamplingSettings
    as_json: bool
    stats: bool

    def hold(self, runner: Runner, prompt: str | None) -> None:
        generator, raw, system = Generator(runner), self.prompts.raw, self.prompts.system
        encode_chat = None if raw else generator.chat_encoder(self.prompts.template_variables())
        messages = [] if system is None else [{"role": "system", "content": system}]
        for turn in _typed_lines() if prompt is None else [prompt]:
            check_text(turn + (system or ""))
            generator.check_length(turn)
            messages.append({"role": "user", "content": turn})
            ids = encode_chat(messages) if encode_chat else generator.tokenizer.encode(turn)
            completion = self._answer(generator, ids)
            messages.append({"role": "assistant", "content": completion.text})
            self._finish(runner, completion)

    def _answer(self, generator: Generator, prompt: list[int]) -> Completion:
        numbers = count(1)

        def show(piece: Piece) -> None:
            if self.stats:
                via = f"  via {', '.join(piece.paths)}" if piece.paths else ""
                say(f"token {next(numbers):4}  {describe_cost(piece.cost)}{via}  {piece.text!r}")
            elif not self.as_json:
                print(piece.text, end="", flush=True)

        return generator.generate(prompt, self.sampling, show, continues_text=self.prompts.raw)

    def _finish(self, runner: Runner, done: Completion) -> None:
        if self.as_json:
            ranks = [
                info._asdict()
                | {"peak_rss_bytes": report.peak_rss_bytes}
                | report.mean_step._asdict()
                for info, report in zip(runner.ranks, done.ranks, strict=True)
            ]
            print(json.dumps(vars(done) | {"ranks": ranks}), flush=True)
        else:  # with --stats the text has waited, so as not to be cut up by those lines
            print(done.text if self.stats else "", flush=True)
        if len(done.prompt_token_ids) + len(done.token_ids) == runner.context:
            say(f"The context of {runner.context} tokens is full.")
        if self.stats:
            for rank, report in enumerate(done.ranks):
                say(f"rank  {rank:4}  {describe_cost(report.mean_step)}  per decoded token")
            for stage in runner.plan.stages:
                for line in runner.ranks[stage.ranks[0]].paths:
                    say(line)
            say(f"tokens/s: prefill {done.prefill_tok_s:.1f}, decode {done.decode_tok_s:.1f}")


def _typed_lines() -> Iterator[str]:
    say("Type a message and press Enter. Ctrl-D ends the chat.")
    with open(0, encoding="utf-8-sig", errors="surrogateescape", closefd=False) as lines:
        while True:
            say("> ", end="")
            if not (line := lines.readline(MOST_CHARACTERS + 2)):
                say("\nspmd: chat ended")  # by Ctrl-D, or by Ctrl-C, on which mpirun closes it
                return
            if line.strip():
                yield line.removesuffix("\n")
