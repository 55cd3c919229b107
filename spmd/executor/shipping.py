"""Sends a rank that lacks the model file its shard, from rank 0."""

from collections import deque

import numpy as np
import xxhash

from spmd.distributed.mailbox import Mailbox, Topic
from spmd.distributed.mpi import wait_for
from spmd.distributed.world import World
from spmd.io import byte_ranges
from spmd.io.byte_ranges import Ranges
from spmd.io.model_file import Manifest, ModelFile
from spmd.io.shard_file import ShardFile
from spmd.io.verified_reads import VerifiedReader, verify_once

BATCH_BYTES = 1 << 20
MAX_IN_FLIGHT = 3  # batches that a rank has requested and not yet received
Batch = tuple[bytes, int]  # some of the file, and its checksum


def obtain(
    world: World, manifest: Manifest, local: ModelFile | None, wanted: Ranges
) -> ModelFile | None:
    """Returns an open file whose `wanted` bytes are checked. All ranks call this together.

    That is `local`, which rank 0 always has, or else a shard. A rank that lacks the model and
    wants none of it gets None.
    """
    shard, missing = None, byte_ranges.union([])
    with world.together():
        if local:
            verify_once(local, wanted)
        elif len(wanted):
            shard = ShardFile(manifest)
            missing = shard.lacks(wanted)
    if any(sizes := world.collect(byte_ranges.size(missing), int)):
        mailbox = Mailbox(world.fatal_copy())
        with world.together():
            if local and world.is_root:
                _serve(mailbox, VerifiedReader(local), sizes)
            elif shard and len(missing):
                _fetch(mailbox, shard, missing)
    with world.together():
        return shard.open(wanted) if shard else local


def _serve(mailbox: Mailbox, reader: VerifiedReader, sizes: list[int]) -> None:
    """Sends the batches that ranks request. After a failure it sends empty ones, to stop them."""
    from tqdm import tqdm  # slow to import

    clients, problem = [rank for rank, size in enumerate(sizes) if size], None
    with tqdm(desc="Sending shards", total=sum(sizes), unit="B", unit_scale=True) as bar:
        while clients:
            wait_for(lambda: any(mailbox.has(rank, Topic.SHARD) for rank in clients))
            for rank in [rank for rank in clients if mailbox.has(rank, Topic.SHARD)]:
                ranges = mailbox.take(rank, Topic.SHARD, list[tuple[int, int]] | None)
                if ranges is None:
                    clients.remove(rank)
                    continue
                try:
                    data = b"" if problem else reader.read(np.array(ranges, np.int64))
                except Exception as error:
                    data, problem = b"", error
                mailbox.post([rank], Topic.SHARD, (data, xxhash.xxh3_64_intdigest(data)))
                bar.update(len(data))
    mailbox.flush()
    if problem:
        raise problem


def _fetch(mailbox: Mailbox, shard: ShardFile, missing: Ranges) -> None:
    batches, in_flight = byte_ranges.batches(missing, BATCH_BYTES), deque[Ranges]()
    try:
        while True:
            while len(in_flight) < MAX_IN_FLIGHT and (ranges := next(batches, None)) is not None:
                mailbox.post([0], Topic.SHARD, ranges.tolist())
                in_flight.append(ranges)
            if not in_flight:
                return
            ranges, (data, checksum) = in_flight.popleft(), mailbox.take(0, Topic.SHARD, Batch)
            if not data:
                return
            shard.add(ranges, data, checksum)
    finally:
        for _ in in_flight:
            mailbox.take(0, Topic.SHARD, Batch)
        mailbox.post([0], Topic.SHARD, None)
        mailbox.flush()
