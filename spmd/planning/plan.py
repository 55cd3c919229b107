"""How a model is divided among the ranks of a job."""

from spmd.io.spec import Record


class Stage(Record, frozen=True):
    """Consecutive blocks of the model, and the ranks that split each of their matrices."""

    first_block: int
    last_block: int
    ranks: tuple[int, ...]
    shares: tuple[float, ...]  # of each rank, in any unit

    @property
    def blocks(self) -> range:
        return range(self.first_block, self.last_block + 1)


class Plan(Record, frozen=True):
    """One stage is tensor parallelism, and several are a pipeline. A rank in none is idle."""

    stages: tuple[Stage, ...]
    exact: bool = False  # whether every matrix is split by rows, so that no sum crosses ranks
    whole_experts: bool = False  # whether a rank holds some experts, not some columns of each
