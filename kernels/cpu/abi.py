"""The argument records of the CPU kernels, and the sizes that lowering must know."""

from typing import NamedTuple

from spmd.kernels.backend import PAGE
from spmd.kernels.formats import BLOCK
from spmd.kernels.runtime.abi import BytePtr, FloatPtr, LongPtr

MIN_SCRATCH_BYTES = 1 << 22  # untouched, it takes no memory

# A quantised block is 32 activations as int8, their f32 scale, and two more words. For weights with
# a zero point, those are what each run of dot products starts from (`dot.zero_point_sums`). For
# weights with minimums, they are minus the sum of the activations under each, as f32.
QUANTIZED_BYTES = BLOCK + 12
SEARCH_TRIALS, FEEDBACK_TRIALS = 20, 24  # scales that are tried for each block of weights


class Group(NamedTuple):
    """Consecutive rows that one expert multiplies."""

    expert: int
    first_row: int
    rows: int


class MatmulArgs(NamedTuple):
    group_count: LongPtr
    groups: BytePtr
    x: BytePtr  # quantised blocks for integer weights, else floats
    out: FloatPtr
    weights: BytePtr
    supers: BytePtr
    supers_strip_step: int
    supers_column_step: int
    super_offset: int  # see `formats.Matrix`
    panels: int
    panel_step: int  # in bytes
    run_tiles: int  # in one strip of one panel
    strips: int  # of one expert
    experts: int
    interleave_strips: int  # consecutive strips of one expert, before the next expert's


class QuantizeArgs(NamedTuple):
    rows: LongPtr
    x: FloatPtr
    out: BytePtr
    width: int
    bits: int  # of the weights' codes, or 0 if they have a minimum
    zero: int
    scales: int


class ScaleSearchArgs(NamedTuple):
    weights: FloatPtr
    importance: FloatPtr  # of each column
    row_blocks: int
    scales: FloatPtr
    zero: int
    table: FloatPtr  # the format's values in ascending order, if it has a table
    peak_values: FloatPtr  # for each trial, the value that a block's peak is scaled to


class FeedbackArgs(NamedTuple):
    weights: FloatPtr  # [strips, columns, lanes]; they are replaced by their errors
    tiles: int  # in a strip
    gains: FloatPtr  # see `feedback.Span`
    units: FloatPtr  # [strips, tiles, lanes], of which scales are whole multiples
    max_factor: float
    factors: FloatPtr  # gets those multiples
    values: FloatPtr  # gets what each weight is rounded to, before its scale
    zero: int
    table: FloatPtr
    peak_values: FloatPtr


class EmbedArgs(NamedTuple):
    rows: LongPtr
    tokens: LongPtr
    table: BytePtr
    supers: BytePtr
    supers_strip_step: int
    supers_column_step: int
    first_token: int
    token_count: int
    scale: float
    out: FloatPtr
    width: int


class AddArgs(NamedTuple):
    rows: LongPtr
    branch: FloatPtr
    branch_scale: float
    out: FloatPtr
    width: int


class ScaleArgs(NamedTuple):
    rows: LongPtr
    x: FloatPtr
    width: int
    weight: FloatPtr


class SoftCapArgs(NamedTuple):
    rows: LongPtr
    x: FloatPtr
    width: int
    cap: float


class AddSquaresArgs(NamedTuple):
    rows: LongPtr
    residual: FloatPtr
    branch: FloatPtr
    branch_scale: float  # 0 if there is no branch
    width: int
    squares: FloatPtr  # gets each row's sum


class SumSquaresArgs(NamedTuple):
    rows: LongPtr
    x: FloatPtr  # at the first run
    x_width: int
    run_width: int
    runs: int
    out: FloatPtr  # at the first column
    width: int


class NormArgs(NamedTuple):
    rows: LongPtr
    x: FloatPtr
    width: int
    weight: FloatPtr
    squares: FloatPtr  # at the first column
    squares_width: int
    columns: int
    size: int
    epsilon: float
    gain: float
    out: FloatPtr


class RouteArgs(NamedTuple):
    rows: LongPtr
    scores: FloatPtr
    width: int
    experts: int
    active: int
    renormalize: int
    is_sigmoid: int
    groups: int
    active_groups: int
    scale: float
    bias: FloatPtr
    selection_bias: FloatPtr
    expert_scales: FloatPtr
    ids: FloatPtr
    weights: FloatPtr
    out_width: int


class SortArgs(NamedTuple):
    rows: LongPtr
    ids: FloatPtr
    ids_width: int
    experts: int
    active: int
    first_held: int
    last_held: int
    slots: LongPtr  # [row, active]: where that choice's result will be, or -1 if on another rank
    sources: LongPtr  # each slot's row
    slot_experts: LongPtr
    slot_count: LongPtr
    groups: LongPtr
    group_count: LongPtr


class WeightedSumArgs(NamedTuple):
    rows: LongPtr
    x: FloatPtr
    slots: LongPtr
    weights: FloatPtr
    weights_width: int
    active: int
    out: FloatPtr
    width: int


class BiasArgs(NamedTuple):
    rows: LongPtr
    x: FloatPtr
    width: int
    bias: FloatPtr
    experts: LongPtr  # of each row
    expert_step: int  # from one expert's bias to the next; 0 if there is only one


class ExpertBiasesArgs(NamedTuple):
    rows: LongPtr
    x: FloatPtr
    width: int
    bias: FloatPtr
    ids: FloatPtr
    weights: FloatPtr
    ids_width: int
    active: int


class GateArgs(NamedTuple):
    rows: LongPtr
    gate: FloatPtr
    up: FloatPtr
    out: FloatPtr
    width: int
    limit: float


class SigmoidGateArgs(NamedTuple):
    rows: LongPtr
    x: FloatPtr
    width: int
    gate: FloatPtr
    gate_width: int
    is_per_row: int


class GatedNormArgs(NamedTuple):
    rows: LongPtr
    x: FloatPtr
    gate: FloatPtr
    has_gate: int
    width: int
    weight: FloatPtr
    head_width: int
    size: int
    epsilon: float


class DecayArgs(NamedTuple):
    rows: LongPtr
    x: FloatPtr
    width: int
    bias: FloatPtr
    rate: FloatPtr


class ConvArgs(NamedTuple):
    scan_count: LongPtr
    scans: BytePtr
    snapshots: LongPtr  # for each row
    states: FloatPtr  # [slot, head, taps - 1, head_width]
    drafts: FloatPtr  # [slot, draft row, head, head_width]
    heads: int
    x: FloatPtr
    weight: FloatPtr
    head_width: int
    taps: int


class DeltaRuleArgs(NamedTuple):
    scan_count: LongPtr
    scans: BytePtr
    snapshots: LongPtr
    states: FloatPtr  # [slot, head, block of 32 value columns, key_width, 32]
    drafts: FloatPtr  # [slot, draft row, head, draft_floats]
    heads: int
    draft_floats: int
    queries: FloatPtr
    keys: FloatPtr
    keys_width: int
    values: FloatPtr
    decay: FloatPtr  # at the first head's
    decay_width: int
    decay_channels: int  # of each head: 1, or key_width
    beta: FloatPtr  # at the first head's
    beta_width: int
    key_width: int
    value_width: int
    group: int
    head_offset: int
    scale: float
    out: FloatPtr


class CopyArgs(NamedTuple):
    rows: LongPtr
    x: FloatPtr
    x_width: int
    sources: LongPtr  # the row of x for each row of out
    out: FloatPtr
    out_width: int
    columns: int


class ClearArgs(NamedTuple):
    rows: LongPtr
    out: FloatPtr
    width: int


ROW_GRAIN = 4  # rows in a task of the kernels that work row by row
TASK_COLUMNS = 1024  # of one row, in a task of the elementwise kernels; about a microsecond's work


EXPONENTS_START = 64  # a cache line for the flag that comes before a KV cache's exponents


class SortByHeadArgs(NamedTuple):
    """A slot is one head of one row. Sorted by head, they are multiplied as experts' slots are."""

    rows: LongPtr
    heads: int
    sources: LongPtr  # for each sorted slot, its place in a buffer
    slots: LongPtr  # the reverse
    slot_count: LongPtr
    groups: LongPtr
    group_count: LongPtr


class ConcatArgs(NamedTuple):
    rows: LongPtr
    heads: int
    first: FloatPtr
    first_width: int  # of a head
    second: FloatPtr
    second_width: int
    out: FloatPtr


class RopeStoreArgs(NamedTuple):
    rows: LongPtr
    slots: LongPtr  # each row's page * PAGE + offset in the page
    rotations: FloatPtr  # each row's cosines, its sines, and then its queries' scale
    rotations_width: int
    queries: FloatPtr
    keys: FloatPtr
    values: FloatPtr
    has_keys: int
    cache: BytePtr  # see native/cache_pages.py
    exponents: BytePtr
    cache_pages: int
    query_heads: int
    cache_heads: int
    head_width: int
    value_width: int
    has_biases: int
    query_bias: FloatPtr
    key_bias: FloatPtr
    value_bias: FloatPtr
    norm_size: int  # 0 if heads are not normalised
    query_norm: FloatPtr
    key_norm: FloatPtr
    norms_values: int
    epsilon: float


class Span(NamedTuple):
    """Up to SPAN_ROWS consecutive rows of one sequence, which attend together."""

    row: int
    rows: int
    stop: int  # how many positions its last row sees, windows aside
    pages: LongPtr
    part: int  # the one partition of their context to attend to, or -1 for all


SPAN_ROWS = 24
SCORE_CHUNK = 128  # positions scored between two updates of the running softmax
PART = 512  # positions in a partition, which has its own softmax so that threads can share it
MAX_SPLIT_ROWS = 16  # a step with more rows has enough tasks without splitting the context
SOFTMAX_FLOATS = 32  # before a query's result: a vector of its maximum score, and one of its sum


class AttendArgs(NamedTuple):
    span_count: LongPtr  # for `join_parts`, the number of rows that were split: all or none
    spans: BytePtr
    positions: LongPtr
    parts: FloatPtr  # [part, MAX_SPLIT_ROWS, query head, softmax and result]
    queries: FloatPtr
    cache: BytePtr
    exponents: BytePtr
    cache_pages: int
    out: FloatPtr
    query_heads: int
    head_width: int
    value_width: int
    query_width: int
    group: int
    head_offset: int
    scale: float
    window: int
    has_sinks: int
    sinks: FloatPtr
    gives_lse: int


class MergeAttentionArgs(NamedTuple):
    rows: LongPtr
    x: FloatPtr
    out: FloatPtr
    ranks: int
    heads: int
    head_width: int
    has_sinks: int
    sinks: FloatPtr


def attend_scratch_bytes(group: int, query_width: int, value_width: int) -> int:
    """Returns the room for each query, two chunks of its scores, and two running softmaxes.

    One page of latents follows them.
    """
    floats = query_width + 2 * SCORE_CHUNK + 2 * (SOFTMAX_FLOATS + value_width)
    return 4 * SPAN_ROWS * group * floats + 2 * PAGE * value_width
