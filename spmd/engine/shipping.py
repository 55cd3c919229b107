"""Getting a rank that lacks the model its own bytes of it, from rank 0."""

from collections import deque
from contextlib import ExitStack, closing
from dataclasses import replace

import xxhash

from spmd.comm.mailbox import Mailbox, Topic
from spmd.comm.world import World, wait_for
from spmd.io import byte_ranges
from spmd.io.byte_ranges import Ranges
from spmd.io.model_file import Manifest
from spmd.io.shard_file import ShardFile
from spmd.io.verified_reads import VerifiedReader

BATCH_BYTES = 1 << 20
AHEAD = 3  # batches that a rank asks for before the first has come


def obtain(world: World, manifest: Manifest, wanted: Ranges | None) -> Manifest:
    """All ranks call this together. One that wants some bytes gets the manifest of its shard."""
    shard, missing = None, byte_ranges.union([])
    with ExitStack() as stack:
        with world.together():
            if wanted is not None and len(wanted):
                shard = stack.enter_context(closing(ShardFile(manifest)))
                missing = shard.lacks(wanted)
        if any(sizes := world.collect(byte_ranges.size(missing))):
            mailbox = Mailbox(world.fatal_copy())
            with world.together():
                reader = (
                    stack.enter_context(closing(VerifiedReader(manifest)))
                    if world.is_root
                    else None
                )
            with world.together():
                if reader:
                    _serve(mailbox, reader, sizes)
                elif shard and len(missing):
                    _fetch(mailbox, shard, missing)
    return replace(manifest, path=shard.path) if shard else manifest


def _serve(mailbox: Mailbox, reader: VerifiedReader, sizes: list[int]) -> None:
    """After a failure it answers with nothing, until every rank has said that it is done."""
    from tqdm import tqdm  # slow to import

    asking, problem = [rank for rank, size in enumerate(sizes) if size], None
    with tqdm(desc="Sending shards", total=sum(sizes), unit="B", unit_scale=True) as bar:
        while asking:
            wait_for(lambda: any(mailbox.has(rank, Topic.SHARD) for rank in asking))
            for rank in [rank for rank in asking if mailbox.has(rank, Topic.SHARD)]:
                if (ranges := mailbox.take(rank, Topic.SHARD)) is None:
                    asking.remove(rank)
                    continue
                try:
                    data = b"" if problem else reader.read(ranges)
                except Exception as error:
                    data, problem = b"", error
                mailbox.post([rank], Topic.SHARD, (data, xxhash.xxh3_64_intdigest(data)))
                bar.update(len(data))
    mailbox.flush()
    if problem:
        raise problem


def _fetch(mailbox: Mailbox, shard: ShardFile, missing: Ranges) -> None:
    batches, asked = byte_ranges.batches(missing, BATCH_BYTES), deque[Ranges]()
    try:
        while True:
            while len(asked) < AHEAD and (ranges := next(batches, None)) is not None:
                mailbox.post([0], Topic.SHARD, ranges)
                asked.append(ranges)
            if not asked:
                return
            ranges, (data, checksum) = asked.popleft(), mailbox.take(0, Topic.SHARD)
            if not data:
                return
            shard.add(ranges, data, checksum)
    finally:
        for _ in asked:
            mailbox.take(0, Topic.SHARD)
        mailbox.post([0], Topic.SHARD, None)
        mailbox.flush()
