"""The tables of `spmd.bench collectives`, and what has become slower than in a saved run."""

import sys
from collections.abc import Iterator
from itertools import groupby, permutations
from pathlib import Path

import msgspec

from spmd.cli.display import print_table, say
from spmd.comm.benchmark import Report, Result
from spmd.errors import UserError, reading
from spmd.text.limits import read_text_file
from spmd.units import parse_size

SLOWER = 1.3  # as a ratio; runs on one cluster differ by less
NOISE_US = 20.0


def sizes_between(first: str, last: str) -> list[int]:
    try:
        smallest, largest = parse_size(first), parse_size(last)
    except ValueError as error:
        raise UserError(str(error)) from None
    if not 4 <= smallest <= largest <= 256 << 20:
        raise UserError("sizes must run from --smallest up to --largest, within 4 bytes and 256M")
    return [smallest << shift for shift in range(0, (largest // smallest).bit_length(), 2)]


def read_baseline(path: Path, ranks: int) -> Report:
    with reading(path, "baseline (save one with --json)", msgspec.DecodeError):
        earlier = msgspec.json.decode(read_text_file(path), type=Report)
    if earlier.ranks != ranks:
        raise UserError(f"{path} is from {earlier.ranks} ranks, and this job has {ranks}")
    return earlier


def print_report(report: Report, earlier: Report | None, as_json: bool) -> None:
    slower = [*_slower_links(report, earlier), *_slower_results(report, earlier)] if earlier else []
    if as_json:
        print(msgspec.json.encode(msgspec.structs.replace(report, slower=slower)).decode())
        return
    if links := report.links:
        _print_matrix("latency, us", report.hosts, links.latency_us)
        _print_matrix("a message, us", report.hosts, links.message_us)
        _print_matrix("bandwidth, MB/s", report.hosts, links.megabytes_per_s)
        print("ring:", *(report.hosts[peer] for peer in report.ring), end="\n\n")
    for op, results in groupby(report.results, lambda result: result.op):
        header = op, "size", "path", "wire", "time us", "algbw GB/s", "busbw GB/s", "wrong"
        print_table(header, map(_cells, results), sys.stdout)
        print()
    for line in slower:
        print(f"SLOWER  {line}")
    if earlier and not slower:
        say("Nothing is slower than in the baseline.")


def _cells(r: Result) -> tuple[object, ...]:
    rates = f"{r.algbw:.4f}", f"{r.busbw:.4f}"
    return r.algorithm, r.size, r.path, r.wire, f"{r.time_us:.1f}", *rates, r.wrong


def _print_matrix(title: str, hosts: list[str], values: list[list[float]]) -> None:
    rows = (
        [host, *(f"{value:.1f}" if value else "-" for value in row)]
        for host, row in zip(hosts, values, strict=True)
    )
    print_table([title, *hosts], rows, sys.stdout)
    print()


def _slower_results(report: Report, earlier: Report) -> Iterator[str]:
    before = {(r.op, r.size, r.algorithm): r for r in earlier.results}
    for now in report.results:
        then = before.get((now.op, now.size, now.algorithm))
        if then and now.time_us > SLOWER * then.time_us + NOISE_US:
            ways = [f"{each.wire} {each.path}" for each in (now, then)]
            change = ", by {} in place of {}".format(*ways) if ways[0] != ways[1] else ""
            times = f"{now.time_us:.1f} us, was {then.time_us:.1f}"
            yield f"{now.op} {now.algorithm} of {now.size} bytes: {times}{change}"


def _slower_links(report: Report, earlier: Report) -> Iterator[str]:
    """A link is timed only briefly, so it must have slowed by more to be reported."""
    if not (report.links and earlier.links and report.hosts == earlier.hosts):
        return
    for i, j in permutations(range(len(report.hosts)), 2):
        now, then = (each.megabytes_per_s[i][j] for each in (report.links, earlier.links))
        if now * SLOWER**2 < then:
            yield f"{report.hosts[i]} to {report.hosts[j]}: {now:.1f} MB/s, was {then:.1f}"
