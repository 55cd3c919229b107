"""How a model is divided among the ranks of a job."""

from msgspec import field

from spmd.kernels.backend import MAX_DRAFT
from spmd.models.spec import ModelSpec
from spmd.models.tensors import round_up
from spmd.record import Record

STEP_ROWS = 256  # the most tokens in one step
PASS_ROWS = 4  # reading the weights costs a step as much as so many more rows would


class Stage(Record, frozen=True):
    """Consecutive sublayers of the model, and the ranks that split each of their matrices."""

    first_sublayer: int = field(name="first_block")  # as saved plans call them
    last_sublayer: int = field(name="last_block")
    ranks: tuple[int, ...]
    shares: tuple[float, ...]  # of each rank, in any unit

    @property
    def sublayers(self) -> range:
        return range(self.first_sublayer, self.last_sublayer + 1)


class Plan(Record, frozen=True):
    """One stage is tensor parallelism, and several are a pipeline. A rank in none is idle."""

    stages: tuple[Stage, ...]
    exact: bool = False  # whether every matrix is split by rows, so that no sum crosses ranks
    whole_experts: bool = False  # whether a rank holds some experts, not some columns of each
    # Up to so many ranks that share a KV head deal out its pages, where each would have a copy.
    decode_context_parallel_size: int = 1

    @classmethod
    def equal_shares(cls, spec: ModelSpec, ranks: int, whole_experts: bool = False) -> "Plan":
        stage = Stage(0, spec.sublayer_count - 1, tuple(range(ranks)), (1,) * ranks)
        return cls((stage,), whole_experts=whole_experts)

    @property
    def ranks(self) -> list[int]:
        return [rank for stage in self.stages for rank in stage.ranks]

    def describe(self) -> str:
        ranks, stages = len(self.ranks), len(self.stages)
        kind = f"a pipeline of {stages} stages" if stages > 1 else "tensor parallel"
        options = ", exact" * self.exact + ", by whole experts" * self.whole_experts
        if (size := self.decode_context_parallel_size) > 1:
            options += f", decode context parallel size {size}"
        return f"{kind} on {ranks} ranks{options}" if ranks > 1 else "one rank"


def output_rows(sequences: int) -> int:
    """The most rows of logits that a step gives."""
    return sequences + MAX_DRAFT


def chunk_rows(tokens: int, stages: int) -> int:
    """Returns how many of a prompt's tokens to put in each step.

    Short chunks fill a pipeline sooner, and long ones go through the weights less often.
    """
    if stages == 1:
        return STEP_ROWS
    best = (tokens * PASS_ROWS / (stages - 1)) ** 0.5  # where those two costs are equal
    return min(round_up(int(best) + 1, 8), STEP_ROWS)
