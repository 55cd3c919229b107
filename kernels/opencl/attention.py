"""Launches of the kernels for rope, the KV cache and attention."""

from spmd.kernels import ops
from spmd.kernels.formats import LANES
from spmd.kernels.opencl.inputs import BLOCK_ROWS
from spmd.kernels.opencl.launcher import Launcher
from spmd.kernels.opencl.shapes import ATTENTION_PARTS

ATTENTION = "lanes kv_cache attention"
MAX_HEADS = 4  # the query heads that one work-group of `attend` in attention.cl takes
MANY_BLOCKS = 16  # with so many query blocks, a GPU has work items to spare


def rope_store(launcher: Launcher, op: ops.RopeStore) -> None:
    held, step = launcher.workspace.buffer, launcher.inputs.buffer
    vector, width, norm = launcher.workspace.vector, op.cache.head_width, op.head_norm
    buffers = op.queries, op.keys, op.values
    biases = map(vector, op.biases or [None] * 3, (each.width if each else 0 for each in buffers))
    norms = vector(norm and norm.queries, width), vector(norm and norm.keys, width)
    sizes = (norm.size, float(norm.epsilon), norm.norms_values) if norm else (0, 0.0, False)
    args = *(each and held(each) for each in buffers), *biases, *norms, *sizes
    for part in launcher.workspace.cache(op.cache):
        queries = 0 if part.first_head else op.queries.width // width
        stored = 2 * part.heads if op.keys else 0
        grid, heads = launcher.groups(stored + queries, 32), (op.cache.heads, queries)
        own = step, *part, *heads, launcher.inputs.rope_starts[op.rope], *args
        rows, constants = launcher.rows(op.queries), _constants(launcher, op.cache)
        launcher.launch(f"{ATTENTION} rope_store", rows, grid, *own, **constants)


def attend(launcher: Launcher, op: ops.Attend) -> None:
    held, step = launcher.workspace.buffer, launcher.inputs.buffer
    heads, window = op.queries.width // op.cache.query_width, op.cache.window or 1 << 30
    blocks, scratch = launcher.inputs.query_blocks, launcher.workspace.scratch
    partial = scratch("parts of attention", op.out.rows, ATTENTION_PARTS * op.queries.row_bytes)
    softmaxes = scratch("softmaxes", op.out.rows, ATTENTION_PARTS * heads * 8)
    queries = (
        held(op.queries),
        heads,
        op.group,
        op.head_offset,
        float(op.scale),
        window,
    )
    path, constants = f"{ATTENTION} attend", _constants(launcher, op.cache)
    for part in launcher.workspace.cache(op.cache):
        grid = launcher.groups(ATTENTION_PARTS * part.heads * -(-op.group // MAX_HEADS), 256)
        args = step, *part, *queries, partial, softmaxes
        if not launcher.shapes.is_for_processor:
            many, sharing = grid._replace(min_rows=MANY_BLOCKS), constants | {"SHARED": 4}
            launcher.launch(path, blocks, many, *args, **sharing)
            grid = grid._replace(max_rows=MANY_BLOCKS - 1)
        launcher.launch(path, blocks, grid, *args, **constants)
    parts = step, partial, softmaxes, window, launcher.workspace.vector(op.sinks, heads)
    if op.cache.shard.is_split:
        launcher.by_vectors(f"{ATTENTION} join_with_lse", op.out, *parts, lanes=4, **constants)
    else:
        launcher.by_spans(f"{ATTENTION} join_parts", op.out, *parts, **constants)


def merge(launcher: Launcher, op: ops.MergeAttention) -> None:
    args = launcher.workspace.buffer(op.x), op.ranks, op.head_width // 4, ops.LSE_WIDTH // 4
    sinks = launcher.workspace.vector(op.sinks, op.heads)
    launcher.by_vectors("merge_attention merge_attention", op.out, *args, sinks, lanes=4)


def _constants(launcher: Launcher, cache: ops.Cache) -> dict[str, int]:
    return {
        "WIDTH": cache.head_width,
        "LATENT_WIDTH": cache.latent_width,
        "IS_QUANTIZED": int(cache.is_quantized),
        "LANES": LANES if launcher.shapes.is_for_processor else 4,
        "PARTS": ATTENTION_PARTS,
        "MAX_HEADS": MAX_HEADS,
        "BLOCK_ROWS": BLOCK_ROWS,
        "SHARED": 1,
        "PERIOD": cache.shard.period,
        "FIRST_HELD": cache.shard.held.start,
        "HELD": len(cache.shard.held),
        "LSE_WIDTH": ops.LSE_WIDTH,
    }
