"""Prints tokens per second over HTTP, beside the same requests through `spmd.LLM`.

python benchmarks/serving.py model.h5
"""

import asyncio
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import cyclopts
from commands import output

from spmd.cli.display import print_table
from spmd.launch import mpirun

DIRECT = """
import json, sys, time, spmd
model, prompts, options = json.loads(sys.argv[1])
with spmd.LLM(model, draft="none", plan="tensor", context=1024) as llm:
    llm.generate("Warm up.", **options)
    started = time.perf_counter()
    llm.generate(prompts, **options)
    if llm.rank == 0:
        print(time.perf_counter() - started)
"""


async def ask_all(url: str, prompts: list[str], options: dict[str, object]) -> float:
    async def ask(prompt: str) -> None:
        body = {"messages": [{"role": "user", "content": prompt}], **options}
        async with session.post(f"{url}/v1/chat/completions", json=body) as response:
            await response.read()

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await ask("Warm up.")
        started = time.perf_counter()
        await asyncio.gather(*map(ask, prompts))
        return time.perf_counter() - started


def over_http(
    model: Path, ranks: int, prompts: list[str], options: dict[str, object]
) -> list[float]:
    flags = "--port", "0", "--json", "--draft", "none", "--plan", "tensor", "--context", "1024"
    command = mpirun.local_command(ranks, "-m", "spmd.serve", "--model", str(model), *flags)
    seconds = []
    for stream in (False, True):  # a server each, so that none has the prompts in its cache
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=mpirun.environment(), **pipes) as server:
            url = json.loads(server.stdout.readline())["url"]
            seconds.append(asyncio.run(ask_all(url, prompts, options | {"stream": stream})))
            server.terminate()
    return seconds


def compare(model: Path, *, ranks: int = 2, tokens: int = 48, rounds: int = 3) -> None:
    options, rows = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}, []
    for clients in (1, 64):
        prompts = [f"Tell me about the number {n}." for n in range(clients)]
        direct = mpirun.local_command(
            ranks, "-c", DIRECT, json.dumps([str(model), prompts, options])
        )
        runs = [
            [float(output(*direct)), *over_http(model, ranks, prompts, options)]
            for _ in range(rounds)
        ]
        rates = [clients * tokens / statistics.median(each) for each in zip(*runs, strict=True)]
        rows.append([clients, *(f"{rate:.1f} ({rate / rates[0]:.2f})" for rate in rates)])
    print_table(("clients", "spmd.LLM", "HTTP", "HTTP, streamed"), rows, sys.stdout)


if __name__ == "__main__":
    cyclopts.run(compare)
