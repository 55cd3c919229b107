"""`spmd.LLM`: the engine in a user's own script."""

import atexit
import math
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from types import TracebackType
from typing import Any, NamedTuple, Self

from tqdm import tqdm

from spmd.config import DEFAULT_BATCH, MAX_BATCH, ModelSettings, changed
from spmd.distributed.messages import decode
from spmd.distributed.watchdog import Watchdog
from spmd.distributed.world import World, printable
from spmd.engine.engine import Engine
from spmd.errors import UserError
from spmd.executor.agreement import check_agreement
from spmd.executor.runner import Broadcast, Runner
from spmd.planner.workload import Workload
from spmd.protocol.arguments import Fields, read_inputs
from spmd.protocol.generation import Answer, Generation, GenerationRequest, parser_for
from spmd.protocol.request_parser import RequestParser
from spmd.protocol.scoring import paired, start_scoring, total_logprob

PROGRESS_DELAY_S = 2  # quicker calls show no progress bar


class _Output(NamedTuple):
    """The result of a call, which rank 0 broadcasts to the other ranks."""

    results: Sequence[Answer | list[Answer] | float] = ()
    is_single: bool = False
    text: str | None = None  # the next piece of a stream; None ends it
    error: str | None = None

    def result(self) -> Any:
        return self.results[0] if self.is_single else list(self.results)


class LLM:
    """A model split over all ranks. Every rank makes the same calls, and gets the same results.

    Options are the commands' flags, with underscores. Only rank 0's prompts are read.
    """

    def __init__(self, model: object, *, batch: int = DEFAULT_BATCH, **options: Any) -> None:
        self._world = World()
        self.rank, self.size = self._world.rank, self._world.size
        if self.size > 1:
            _abort_on_uncaught_exceptions(self._world)
        settings, invalid = ModelSettings(), None
        try:
            settings = _settings({"model": str(model), **options})
        except UserError as error:
            invalid = error
        self._watchdog = Watchdog(self._world, settings.rank.timeout)
        try:
            with self._world.together():
                if invalid:
                    raise invalid
                if batch not in range(1, MAX_BATCH + 1):
                    raise UserError(f"batch must be from 1 to {MAX_BATCH}")
            batch = int(batch)
            check_agreement(self._world, "spmd.LLM", {"settings": settings, "batch": batch})
            self._runner = Runner(self._world, settings, Workload(sequences=batch))
            self._engine = Engine(self._runner) if self.rank == 0 else None
        except BaseException:
            self._watchdog.stop()
            raise
        self._watchdog.leave()
        self._is_open, self.context = True, self._runner.context
        atexit.register(self.close)

    def generate(self, prompts: Any, *, use_tqdm: bool = True, **options: Any) -> Any:
        """Returns the `Answer` to a prompt, or a list of them for an iterable of prompts.

        A prompt is a user's message; text to continue, with `raw=True`; token ids; or a dict of
        a `prompt` and its own options. With `n`, a list of that many stands in for each answer.
        """
        return self._complete(prompts, "prompt", options, use_tqdm)

    def chat(self, messages: Any, *, use_tqdm: bool = True, **options: Any) -> Any:
        """Returns the `Answer` that follows a list of messages, or a list for several chats.

        A chat may be a dict of `messages` and its own options. Earlier turns stay in the cache.
        """
        return self._complete(messages, "messages", options, use_tqdm)

    def score(
        self, prompts: Any, continuations: Any, *, use_tqdm: bool = True, **options: Any
    ) -> Any:
        """Returns the log-probability of each continuation after its prompt, as a list of floats.

        A single prompt or continuation goes with each of the others, and one of each gives a float.
        A prompt is plain text, token ids or a chat; with `raw=False`, text is a user's message.
        """
        if self._engine is None:
            return self._receive().result()
        with self._leading() as generations:
            inputs = read_inputs(prompts, "prompt"), read_inputs(continuations, "prompt")
            for prompt, continuation in paired(*inputs):
                asked = _request(prompt, {"raw": True, **options})
                generations.append(start_scoring(self._engine, self._parser, asked, continuation))
            _run(self._engine, generations, use_tqdm)
            is_single = all(each.is_single for each in inputs)
            return self._shared(_Output(list(map(total_logprob, generations)), is_single))

    def stream(self, prompt: Any, **options: Any) -> Iterator[str]:
        """Yields the answer's text as it is generated. Leaving the loop cancels the request."""
        if self._engine is None:
            while (text := self._receive().text) is not None:
                yield text
            return
        with self._leading() as generations:
            inputs = read_inputs(prompt, "prompt")
            if not inputs.is_single or (asked := _request(inputs.each[0], options)).n not in (
                None,
                1,
            ):
                raise UserError("a stream has one prompt and one answer")
            generations.append(Generation(self._engine, asked.parse(self._parser)))
            (request,) = generations[0].requests
            yielded = 0  # other calls that step the engine also advance this request
            while not generations[0].is_done or yielded < len(request.texts):
                if yielded == len(request.texts):
                    self._check_open()
                    self._engine.step()
                text, yielded = "".join(request.texts[yielded:]), len(request.texts)
                if text:
                    self._runner.broadcast(_Output(text=text))
                    yield text
            generations[0].answers()  # raises if it has failed
            self._runner.broadcast(_Output())

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            atexit.unregister(self.close)
            try:
                with self._watchdog.attending():
                    self._runner.stop() if self.rank == 0 else self._runner.follow()
            finally:
                self._watchdog.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not kind or self.size == 1:  # closing would hang if only this rank has raised
            self.close()

    def _complete(self, given: Any, name: str, options: Fields, use_tqdm: bool) -> Any:
        if self._engine is None:
            return self._receive().result()
        with self._leading() as generations:
            inputs = read_inputs(given, name)
            asked = [_request(fields, options) for fields in inputs.each]
            for each in asked:
                generations.append(Generation(self._engine, each.parse(self._parser)))
            _run(self._engine, generations, use_tqdm)
            choices = [generation.answers() for generation in generations]
            answers = [c if each.n else c[0] for each, c in zip(asked, choices, strict=True)]
            return self._shared(_Output(answers, inputs.is_single))

    def _shared(self, output: _Output) -> Any:
        self._runner.broadcast(output)
        return output.result()

    @cached_property
    def _parser(self) -> RequestParser:
        assert self._engine
        return parser_for(self._engine)

    @contextmanager
    def _leading(self) -> Iterator[list[Generation]]:
        """Yields a list for generations, which it cancels on exit. Broadcasts any UserError."""
        self._check_open()
        generations = list[Generation]()
        try:
            with self._watchdog.attending():
                yield generations
        except UserError as error:
            self._runner.broadcast(_Output(error=printable(str(error))))
            raise
        finally:
            for generation in generations:
                generation.cancel()

    def _receive(self) -> _Output:
        """Runs rank 0's steps on this rank, and returns the result that it then broadcasts."""
        self._check_open()
        with self._watchdog.attending():
            message = self._runner.listen()
        if not isinstance(message, Broadcast):
            self._watchdog.stop()
            self._is_open = False
            raise UserError("rank 0 has closed the model; every rank must make the same calls")
        if (output := decode(bytes(message.value), _Output)).error:
            raise UserError(output.error)
        return output

    def _check_open(self) -> None:
        if not self._is_open:
            raise UserError("this LLM is closed")


def _request(fields: Fields, options: Fields) -> GenerationRequest:
    """A prompt's own fields come before the call's options."""
    return GenerationRequest().changed(options | {k: v for k, v in fields.items() if v is not None})


def _run(engine: Engine, generations: list[Generation], use_tqdm: bool) -> None:
    """Steps the engine until all are done, or one has failed."""
    waiting = {request for generation in generations for request in generation.requests}
    total, bar = len(waiting), None
    show_at = time.monotonic() + PROGRESS_DELAY_S if use_tqdm and total > 1 else math.inf
    with ExitStack() as stack:
        while waiting:
            # Not tqdm's own `delay`, since even a hidden bar starts a thread.
            if bar is None and time.monotonic() >= show_at:
                shown = tqdm(unit=" requests", total=total, initial=total - len(waiting))
                bar = stack.enter_context(shown)
            stepped = waiting.intersection(engine.step())
            if errors := [request.error for request in stepped if request.error]:
                raise UserError(errors[0])
            done = {request for request in stepped if request.completion}
            waiting -= done
            if bar is not None:
                bar.update(len(done))


def _settings(options: dict[str, Any]) -> ModelSettings:
    settings, inner = ModelSettings(), {}
    if isinstance(options.get("shares"), Iterable) and not isinstance(options["shares"], str):
        options["shares"] = ",".join(map(str, options["shares"]))
    for name in ("rank", "cluster"):
        part = getattr(settings, name)
        inner[name] = changed(part, {key: options.pop(key) for key in vars(part) if key in options})
    return replace(changed(settings, options), **inner)


def _abort_on_uncaught_exceptions(world: World) -> None:
    """Makes a crash on this rank end the job, or the other ranks would wait for ever."""
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, where: TracebackType | None) -> None:
        show(kind, error, where)
        sys.stdout.flush()
        sys.stderr.flush()
        world.abort()

    sys.excepthook = hook
