"""`spmd.LLM`: the engine in a user's own script."""

import atexit
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from types import TracebackType
from typing import Any, NamedTuple, Self, overload

from spmd.config import DEFAULT_BATCH, MAX_BATCH, ModelSettings, changed
from spmd.distributed.messages import decode
from spmd.distributed.watchdog import Watchdog
from spmd.distributed.world import World, printable
from spmd.engine.engine import Engine
from spmd.engine.request import Completion, Request
from spmd.errors import UserError
from spmd.executor.agreement import check_agreement
from spmd.executor.runner import Broadcast, Runner
from spmd.planner.workload import Workload
from spmd.protocol.generation import Generation, GenerationRequest, parser_for
from spmd.text.tokenizer import Message


class _Output(NamedTuple):
    """The result of a call, which rank 0 broadcasts to the other ranks."""

    completions: Sequence[Completion] = ()
    text: str | None = None  # the next piece of a stream; None ends it
    error: str | None = None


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
            check_agreement(self._world, "spmd.LLM", {"settings": settings, "batch": batch})
            self._runner = Runner(self._world, settings, Workload(sequences=batch))
            self._engine = Engine(self._runner) if self.rank == 0 else None
        except BaseException:
            self._watchdog.stop()
            raise
        self._watchdog.leave()
        self._is_open, self.context = True, self._runner.context
        atexit.register(self.close)

    @overload
    def generate(self, prompts: str, **options: Any) -> Completion: ...
    @overload
    def generate(self, prompts: Sequence[str], **options: Any) -> list[Completion]: ...
    def generate(
        self, prompts: str | Sequence[str], **options: Any
    ) -> Completion | list[Completion]:
        """Answers a prompt, or many at once. With `raw=True` it continues them as plain text."""
        if isinstance(prompts, str):
            return self._complete([{"prompt": prompts, **options}])[0]
        return self._complete([{"prompt": prompt, **options} for prompt in prompts or ()])

    def chat(self, messages: Sequence[Message], **options: Any) -> Completion:
        """Returns the assistant's next message. Earlier turns are reused from the prefix cache."""
        return self._complete([{"messages": messages, **options}])[0]

    def stream(self, prompt: str | Sequence[Message], **options: Any) -> Iterator[str]:
        """Yields the answer's text as it is generated. Leaving the loop cancels the request."""
        if self._engine is None:
            while (text := self._receive().text) is not None:
                yield text
            return
        fields = {"prompt" if isinstance(prompt, str) else "messages": prompt, **options}
        with self._submitted(self._engine, [fields]) as (request,):
            yielded = 0  # other calls that step the engine also advance this request
            while not request.completion or yielded < len(request.texts):
                if yielded == len(request.texts):
                    self._check_open()
                    _step(self._engine, request)
                text, yielded = "".join(request.texts[yielded:]), len(request.texts)
                if text:
                    self._runner.broadcast(_Output(text=text))
                    yield text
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

    def _complete(self, inputs: list[dict[str, Any]]) -> list[Completion]:
        if self._engine is None:
            return list(self._receive().completions)
        with self._submitted(self._engine, inputs) as requests:
            for request in requests:
                while not request.completion:
                    _step(self._engine, request)
            completions = [each.completion for each in requests if each.completion]
            self._runner.broadcast(_Output(completions))
            return completions

    @contextmanager
    def _submitted(self, engine: Engine, inputs: list[dict[str, Any]]) -> Iterator[list[Request]]:
        """Adds requests to the engine, cancels them on exit, and broadcasts any UserError."""
        self._check_open()
        requests = []
        try:
            with self._watchdog.attending():
                for fields in inputs:
                    parsed = GenerationRequest().changed(fields).parse(parser_for(engine))
                    requests += Generation(engine, parsed).requests
                yield requests
        except UserError as error:
            self._runner.broadcast(_Output(error=printable(str(error))))
            raise
        finally:
            for request in requests:
                engine.cancel(request)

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


def _step(engine: Engine, awaited: Request) -> None:
    if awaited.error:
        raise UserError(awaited.error)
    engine.step()


def _settings(options: dict[str, Any]) -> ModelSettings:
    settings, inner = ModelSettings(), {}
    if isinstance(options.get("shares"), list | tuple):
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
