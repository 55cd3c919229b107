"""The flags that say how a model is split. Light to import, since `--help` is built from it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter
from cyclopts.validators import Number

from spmd.errors import UserError

NAMED_PLANS = ("auto", "tensor", "pipeline")


@Parameter(name="*", group="Cluster")
@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    plan: str = "auto"
    """auto, tensor (every layer is split over all ranks), pipeline, or a file from spmd.plan."""
    shares: str | None = None
    """Each rank's part of the work, such as 2,1,1; 0 leaves it idle. Default: by the plan."""
    stages: Annotated[int | None, Parameter(validator=Number(gte=1))] = None
    """Make a pipeline of this many stages, each split over its ranks."""
    experts: Literal["auto", "inside", "whole"] = "auto"
    """Give a rank some columns of every expert, or some whole experts."""
    decode_context_parallel_size: Annotated[
        int | None, Parameter(alias="--dcp", validator=Number(gte=1))
    ] = None
    """How many ranks that share a KV head split its cache. Default: as memory and time need."""
    exact: bool = False
    """Give the same bits as one rank does, on any number of ranks. It sends more."""
    wire: Literal["auto", "f32", "f16", "q8"] = "auto"
    """How sums cross the network. auto is q8 for a quantised model, and f16 for others."""
    collectives: Literal["auto", "mpi", "ring", "direct"] = "auto"
    """auto shares memory within a host, and measures the fastest way between hosts."""

    @property
    def named_plan(self) -> str | None:
        return self.plan.lower() if self.plan.lower() in NAMED_PLANS else None

    @property
    def plan_file(self) -> Path | None:
        return None if self.named_plan else Path(self.plan).expanduser()

    def check(self, ranks: int) -> None:
        is_lossy, shares = self.wire in ("f16", "q8"), self.read_shares(ranks)
        working = sum(map(bool, shares)) if shares else ranks
        if is_lossy and self.exact:
            raise UserError(f"--exact rounds nothing, so it cannot have --wire {self.wire}")
        if is_lossy and self.collectives == "mpi":
            raise UserError(
                f"--collectives mpi sums only f32, so it cannot have --wire {self.wire}"
            )
        if self.exact and self.experts == "whole":
            raise UserError("--exact splits inside each expert, so it cannot have --experts whole")
        if (size := self.decode_context_parallel_size) is not None and not 1 <= size <= working:
            raise UserError(f"--dcp {size} must be from 1 to the number of ranks, {working}")
        if self.exact and size not in (None, 1):
            raise UserError(
                f"--exact sums each context on one rank, so it cannot have --dcp {size}"
            )
        if self.stages and self.stages > working:
            raise UserError(f"--stages {self.stages} needs as many ranks, and there are {working}")
        if self.named_plan == "tensor" and self.stages not in (None, 1):
            raise UserError("--plan tensor has one stage; for more, give --plan pipeline")
        if self.plan_file and not self.plan_file.exists():
            raise UserError(f"--plan {self.plan} is not {', '.join(NAMED_PLANS)} or a file")
        if self.plan_file and (shares or self.stages or self.experts != "auto"):
            raise UserError("a saved plan has its own --shares, --stages and --experts")
        if self.plan_file and size:
            raise UserError("a saved plan has its own --dcp")

    def read_shares(self, ranks: int) -> list[float] | None:
        if self.shares is None:
            return None
        try:
            shares = [float(word) for word in self.shares.replace(",", " ").split()]
        except ValueError:
            shares = []
        if not (any(shares) and min(shares) >= 0 and math.isfinite(sum(shares))):
            raise UserError(f"--shares {self.shares} is not a list of numbers such as 2,1,1")
        if len(shares) != ranks:
            raise UserError(f"--shares has {len(shares)} numbers, and there are {ranks} ranks")
        return [share / max(shares) for share in shares]

    def is_flat(self, hosts: int) -> bool:
        """Whether ranks on one host should treat each other as they do those on others."""
        return self.collectives != "auto" or (hosts == 1 and self.wire in ("f16", "q8"))

    def wire_for(self, is_quantized: bool, exact: bool) -> str:
        """Returns the wire format. A quantised model rounds its activations to 8 bits anyway."""
        if exact or self.collectives == "mpi":
            return "f32"
        return self.wire.replace("auto", "q8" if is_quantized else "f16")
