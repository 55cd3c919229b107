"""Runs a file of requests. Rank 0 reads and writes the files, and sends lines to the replicas."""

import logging
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import msgspec
from tqdm import tqdm

from spmd.batch.formats import Result, count_tokens, failure_of, parse_line, result_of
from spmd.batch.input_changes import InputChanges, replaced_path
from spmd.batch.job_file import Job, JobFile
from spmd.batch.requests_file import Line, RequestsFile
from spmd.batch.results_file import ResultsFile
from spmd.distributed.mailbox import Topic
from spmd.distributed.mpi import wait_for
from spmd.engine.engine import Engine
from spmd.errors import UserError
from spmd.executor.runner import Runner
from spmd.io.output_file import check_distinct
from spmd.io.resolve import replaced_content_ids
from spmd.protocol.generation import Generation, GenerationRequest, parser_for

log = logging.getLogger(__name__)
QUEUE_FACTOR = 2  # a replica holds this many batches, so it has work while rank 0 is in a step


class BatchJob:
    def __init__(
        self,
        input: Path,
        output: Path,
        part: str | None,
        defaults: GenerationRequest,
        trace: Path | None = None,
    ) -> None:
        """Checks and locks the files. It runs on rank 0, before the model loads."""
        self._requests, self._defaults = RequestsFile(input, part), defaults
        self._job_file = JobFile(output)
        beside = self._job_file.path, replaced_path(output)
        check_distinct(
            {"--input": input, "--output": output, "--trace": trace}
            | {f"{path}, which goes with --output,": path for path in beside}
        )
        self._results = ResultsFile(output)
        if earlier := self._job_file.check(self._job(model="")):
            InputChanges(output, earlier, self._requests)

    def __len__(self) -> int:
        return len(self._requests.keys)

    def run(self, runner: Runner) -> dict[str, float]:
        """Answers the requests that have no result yet, and returns the summary for --json."""
        results, started = self._results, time.perf_counter()
        try:
            job = self._job(runner.manifest.content_id)
            job.chat_template = runner.chat_template
            if earlier := self._job_file.check(job, replaced_content_ids(runner.manifest.path)):
                job = InputChanges(results.path, earlier, self._requests).apply(job)
            results.begin(job)
            runner.world.shutdown.hooks.append(self._save)
            resumed = results.done & self._requests.keys.keys()
            resumed_count, tokens = len(resumed), 0
            lines = (line for line in self._requests if line.id not in resumed)
            with tqdm(
                desc="Answering", total=len(self), initial=resumed_count, unit=" requests"
            ) as bar:
                for result in _distribute(lines, runner, Replica(runner, self._defaults)):
                    results.write(result)
                    tokens += count_tokens(result)
                    bar.update()
            results.save()
            results.close()
            results.check_undamaged()
        finally:
            runner.mailbox.post(runner.leaders[1:], Topic.WORK, None)
        errors = len(results.failed & self._requests.keys.keys())
        counts = {"requests": len(self), "resumed": resumed_count, "errors": errors}
        seconds = time.perf_counter() - started
        return counts | {"tokens": tokens, "seconds": seconds, "replicas": len(runner.leaders)}

    def _save(self, _: str) -> None:
        self._results.save()
        done = len(self._requests.keys.keys() & self._results.done.copy())
        log.info("\nSaved %d of %d results; the same command goes on from there.", done, len(self))

    def _job(self, model: str) -> Job:
        given, builtin = (
            _flat_settings(request) for request in (self._defaults, GenerationRequest())
        )
        settings = {name: value for name, value in given.items() if value != builtin[name]}
        requests = self._requests
        lines = list(requests.keys.items())
        return Job(
            input=requests.digest, part=requests.part, model=model, settings=settings, lines=lines
        )


class Replica:
    """One copy of the model, turning lines into results."""

    def __init__(self, runner: Runner, defaults: GenerationRequest) -> None:
        self._engine, self._defaults = Engine(runner), defaults
        self._parser = parser_for(self._engine, defaults.sampling)
        self._lines: dict[Generation, Line] = {}
        self._rejected: list[Result] = []

    def add(self, line: Line) -> None:
        try:
            parsed = parse_line(line, self._defaults, self._parser)
            self._lines[Generation(self._engine, parsed)] = line
        except UserError as error:
            self._rejected.append(failure_of(line, error))

    def step(self) -> list[Result]:
        results, self._rejected = self._rejected, []
        stepped = dict[Generation, None]()
        for request, tokens in self._engine.step().items():
            generation = cast(Generation, request.group)
            generation.record(request, tokens)
            stepped[generation] = None
        for generation in stepped:
            if generation.is_done:
                line = self._lines.pop(generation)
                try:
                    results.append(result_of(line, generation))
                except UserError as error:
                    results.append(failure_of(line, error))
        return results

    def serve(self) -> None:
        """Answers rank 0's lines until there are no more. Other replicas' leaders run this."""
        mailbox = self._engine.runner.mailbox
        while True:
            while not (self._lines or self._rejected) or mailbox.has(0, Topic.WORK):
                if (line := mailbox.take(0, Topic.WORK, bytes | None)) is None:
                    return
                self.add(msgspec.json.decode(line, type=Line))
            for result in self.step():
                mailbox.post([0], Topic.WORK, msgspec.json.encode(result))


def _distribute(lines: Iterator[Line], runner: Runner, own: Replica) -> Iterator[Result]:
    """Sends each line to the least loaded replica, and yields results as they finish."""
    mailbox, others, loads = runner.mailbox, runner.leaders[1:], dict.fromkeys(runner.leaders, 0)
    while True:
        while min(loads.values()) < QUEUE_FACTOR * runner.sequences and (line := next(lines, None)):
            leader = min(loads, key=loads.__getitem__)
            loads[leader] += 1
            if leader == 0:
                own.add(line)
            else:  # as JSON, since a line may hold integers that MessagePack cannot
                mailbox.post([leader], Topic.WORK, msgspec.json.encode(line))
        if not any(loads.values()):
            return
        if loads[0]:
            results = own.step()
            loads[0] -= len(results)
            yield from results
        else:
            wait_for(lambda: any(mailbox.has(rank, Topic.WORK) for rank in others))
        for rank in others:
            while mailbox.has(rank, Topic.WORK):
                loads[rank] -= 1
                yield msgspec.json.decode(mailbox.take(rank, Topic.WORK, bytes), type=Result)


def _flat_settings(request: GenerationRequest) -> dict[str, Any]:
    """Returns the request's settings in one dict, as they would read back from JSON."""
    fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(asdict(request)))
    return {**fields.pop("sampling"), **fields}
