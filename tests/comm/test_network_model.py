"""The network model, against reported times and against a simulation of every peer."""

import heapq
from collections import defaultdict, deque

import pytest

from spmd.comm.algorithms import ALGORITHMS, ALL_REDUCES, CHUNKS, Peers, messages
from spmd.comm.network_model import CODEC_SECONDS, HEADER_BYTES, Network, Playback, placeholder
from spmd.comm.tuning import SIZES, shortlist
from spmd.comm.wire import Wire
from spmd.topology.cluster_file import read_cluster
from spmd.topology.links import Link
from support import jobs

Q8, AUTO = Wire("q8", 64), ALGORITHMS["auto"]["allreduce"]
ROW = Q8.size(4096)
JETSON = read_cluster(jobs.HERE.parents[1] / "hostfiles/jetson-8.toml").slowest_link([0, 1])
LINKS = JETSON, Link.rated(1e8), Link.rated(1e9, 25, 20), Link.rated(1e11, 2, 0.5)


@pytest.mark.parametrize(("boards", "reported_ms"), [(2, 20), (4, 43), (8, 78)])
def test_distributed_llama_syncs_as_was_reported_on_jetsons(boards, reported_ms):
    """Its root sends Qwen3-8B's embedding to all, and gathers the logits. In between, all send
    each other 72 rows in Q8_0. It writes at most 4096 bytes at a time.
    """

    def phase(sends, receives):
        root = Playback(JETSON)
        for post, size in (root.receive, receives), (root.send, sends):
            for other in range(1, boards):
                for message in messages(placeholder(size), 4096):
                    post(other, message)
        return root.finish()

    row = 4096 // 32 * 34
    costs = [phase(4 * 4096, 0), *[phase(row, row)] * 72, phase(0, 4 * 151936 // boards)]
    seconds, _, sent, received = map(sum, zip(*costs, strict=True))
    assert seconds * 1e3 == pytest.approx(reported_ms, rel=0.2)
    assert boards < 8 or (sent // 1024, received // 1024) == (2254, 2661)  # as reported too


class Recorder(list):
    def stage(self, name, *shape):
        return placeholder(*shape)

    def send(self, rank, data):
        self.append(("send", rank, data.nbytes))

    def receive(self, rank, data):
        self.awaited.append(request := [rank])
        return [request]

    def wait(self, requests):
        if senders := [request.pop() for request in requests if request]:
            self.append(("wait", senders, 0))

    def wait_all(self):
        self.wait(self.awaited)

    def encode(self, x, out, wire):
        self.append(("work", 0, len(x) * wire.values * CODEC_SECONDS))

    decode = encode

    def add(self, first, second, out, wire):
        self.encode(first, out, wire)
        self.encode(second, out, wire)


def simulate(algorithm, peers, link, size):
    """Returns the seconds and each peer's bytes, with every message followed to its receiver."""
    scripts, everyone = [], tuple(range(peers))
    for me in everyone:
        script, x = Recorder(), placeholder(size // Q8.block_bytes, 256)
        script.awaited = []
        ALL_REDUCES[algorithm](script, Peers(everyone, me, everyone), x, Q8, CHUNKS[0] // 68)
        scripts.append(deque(script))
    sent, out_free, in_free = ([0] * peers for _ in range(3))
    events, arrived, blocked, now = [(0, me, -1, 0) for me in everyone], defaultdict(deque), {}, 0
    while events:
        now, me, sender, size = heapq.heappop(events)
        if sender >= 0:  # a message reaches the receiver's link
            in_free[me] = max(now, in_free[me] + (size + HEADER_BYTES) / link.bytes_per_s)
            arrived[sender, me].append(in_free[me])
            if me in blocked:
                heapq.heappush(events, (max(now, blocked.pop(me)), me, -1, 0))
        elif scripts[me]:
            call, other, size = scripts[me][0]
            start = now
            if call == "wait":  # MPI takes in whichever message comes first
                if not (ready := [(arrived[n, me][0], n) for n in other if arrived[n, me]]):
                    blocked[me] = now
                    continue
                other.remove(earliest := min(ready)[1])
                start = max(now, arrived[earliest, me].popleft())
            if call != "wait" or not other:
                scripts[me].popleft()
            done = start + (size if call == "work" else link.message / 2)
            if call == "send":
                leaves, sent[me] = max(done, out_free[me]), sent[me] + size
                out_free[me] = leaves + (size + HEADER_BYTES) / link.bytes_per_s
                comes = leaves + link.seconds(size) - link.message
                heapq.heappush(events, (comes, other, me, size))
            heapq.heappush(events, (done, me, -1, 0))
    assert not any(scripts)
    return now, sent


@pytest.mark.parametrize("peers", [2, 3, 4, 6, 7, 8, 16])
def test_two_peers_stand_for_all(peers):
    for link in LINKS:
        for size in ROW, 32 * ROW:
            name, first, last = Network(peers, link).fastest("allreduce", AUTO, Q8, size)
            seconds, sent = simulate(name, peers, link, size)
            best = min(simulate(other, peers, link, size)[0] for other in AUTO)
            # Where the tree is uneven, a peer in the middle may have the most to do.
            error = 0.2 if peers & (peers - 1) else 0.01
            assert max(first, last).seconds == pytest.approx(seconds, rel=error)
            assert seconds < (1 + error) * best
            assert (first.sent, last.sent) == (sent[0], sent[-1])


def test_few_paths_are_timed_and_none_twice():
    assert len(shortlist(Network(2, JETSON), "allreduce", AUTO, Q8, ROW)) == 1
    for size in SIZES:
        paths = shortlist(Network(8, JETSON), "allreduce", AUTO, Q8, size, ["star"])
        names = {path.algorithm for path in paths}
        most = 6 if size <= 16384 else 3
        assert "star" in names and len(names) <= most + 1 and len(paths) <= most + 3
    assert "scatter-ring" in names  # for switches whose queues overflow, which the model lacks
