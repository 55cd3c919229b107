"""Lowers rope, writes to the KV cache, and attention."""

from typing import assert_never

import numpy as np

from spmd.kernels import ops
from spmd.kernels.cpu import abi
from spmd.kernels.cpu.lowering.call_list import CallList, native, row_tasks
from spmd.kernels.cpu.workspace import Activations
from spmd.kernels.formats import F16, INT8
from spmd.kernels.runtime.abi import pointer

MAX_LATENT_GROUP = 24  # query heads in one task


def lower(calls: CallList, op: ops.AttentionOp) -> None:
    buffer_of = calls.workspace.buffer
    match op:
        case ops.RopeStore():
            _rope_store(calls, op, buffer_of(op.queries))
        case ops.Attend():
            _attend(calls, op)
        case ops.MergeAttention():
            _merge(calls, op, buffer_of(op.out))
        case _:
            assert_never(op)


def _rope_store(calls: CallList, op: ops.RopeStore, queries: Activations) -> None:
    workspace, width = calls.workspace, op.cache.head_width
    query_bias, key_bias, value_bias = op.biases or (None, None, None)
    norm, inputs = op.head_norm, calls.inputs
    keys, values = (workspace.buffer(each or op.queries) for each in (op.keys, op.values))
    if 2 * len(op.rope.frequencies) != width:
        raise ValueError("a rope does not fit its heads")
    args = abi.RopeStoreArgs(
        rows=queries.rows,
        slots=pointer(inputs.cache_rows(op.cache).slots),
        rotations=pointer(inputs.rotations[:, inputs.rope_starts[op.rope] :]),
        rotations_width=inputs.rotations.shape[1],
        queries=queries.at,
        keys=keys.at,
        values=values.at,
        has_keys=op.keys is not None,
        cache=workspace.cache(op.cache),
        exponents=workspace.exponents(op.cache),
        cache_pages=workspace.capacity.local_pages(op.cache),
        query_heads=queries.width // width,
        cache_heads=op.cache.heads,
        head_width=width,
        value_width=op.cache.value_width,
        has_biases=op.biases is not None,
        query_bias=workspace.vector(query_bias, op.queries.width),
        key_bias=workspace.vector(key_bias, keys.width),
        value_bias=workspace.vector(value_bias, values.width),
        norm_size=norm.size if norm else 0,
        query_norm=workspace.vector(norm.queries if norm else None, width),
        key_norm=workspace.vector(norm.keys if norm else None, width),
        norms_values=bool(norm and norm.norms_values),
        epsilon=norm.epsilon if norm else 0,
    )
    calls.add(native("rope:rope_store", _cache_dtype(op.cache)), args, 1, op.cache.heads)


def _attend(calls: CallList, op: ops.Attend) -> None:
    workspace, inputs, cache = calls.workspace, calls.inputs.cache_rows(op.cache), op.cache
    heads, width = op.queries.width // cache.query_width, cache.value_width
    group, offset, tasks, pages = (
        op.group,
        op.head_offset,
        cache.heads,
        workspace.capacity.local_pages(cache),
    )
    if cache.latent_width:  # its many query heads pass for those of several heads with one cache
        tasks = -(-heads // MAX_LATENT_GROUP)
        group, offset, pages = -(-heads // tasks), 0, 0
    shape = inputs.max_parts, abi.MAX_SPLIT_ROWS, heads, abi.SOFTMAX_FLOATS + width
    args = abi.AttendArgs(
        span_count=pointer(inputs.span_count),
        spans=pointer(inputs.spans),
        positions=pointer(inputs.positions),
        parts=pointer(workspace.array("parts", shape, np.float32)),
        queries=workspace.buffer(op.queries).at,
        cache=workspace.cache(op.cache),
        exponents=workspace.exponents(op.cache),
        cache_pages=pages,
        out=workspace.buffer(op.out).at,
        query_heads=heads,
        head_width=cache.head_width,
        value_width=width,
        query_width=cache.query_width,
        group=group,
        head_offset=offset,
        scale=op.scale,
        window=op.cache.window or 1 << 30,
        has_sinks=op.sinks is not None,
        sinks=workspace.vector(op.sinks, heads),
        gives_lse=op.cache.shard.is_split,
    )
    calls.add(native("attention:attend", _cache_dtype(cache)), args, 1, tasks)
    join_args = args._replace(span_count=pointer(inputs.split_rows))
    calls.add(native("attention:join_parts"), join_args, 1, row_tasks(heads * width))
    if abi.TASK_COLUMNS % width == 0 and not args.gives_lse:  # then its tasks are elementwise
        calls.elementwise = workspace.buffer(op.out).rows, op.out.width
    calls.need_scratch(abi.attend_scratch_bytes(group, cache.query_width, width))


def _merge(calls: CallList, op: ops.MergeAttention, out: Activations) -> None:
    parts = calls.workspace.buffer(op.x).at
    sinks = op.sinks is not None, calls.workspace.vector(op.sinks, op.heads)
    shape = op.ranks, op.heads, op.head_width
    args = abi.MergeAttentionArgs(out.rows, parts, out.at, *shape, *sinks)
    calls.add(native("merge_attention:merge_attention"), args, 1, op.heads)


def _cache_dtype(cache: ops.Cache) -> int:
    return INT8 if cache.is_quantized else F16
