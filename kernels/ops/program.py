"""A Program: one rank's forward pass, as a flat list of ops over named buffers."""

from dataclasses import dataclass

from spmd.kernels.ops.attention import AttentionOp, Cache, Rope, RopeStore
from spmd.kernels.ops.buffers import Buffer
from spmd.kernels.ops.collectives import Collective
from spmd.kernels.ops.experts import ExpertOp
from spmd.kernels.ops.matmul import MatmulOp
from spmd.kernels.ops.recurrent import CausalConv, DeltaRule, RecurrentOp, State
from spmd.kernels.ops.rowwise import RowwiseOp

Op = RowwiseOp | MatmulOp | ExpertOp | AttentionOp | RecurrentOp | Collective


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    result: Buffer
    hidden: Buffer | None = None  # the input of the LM head, if it has that

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(op.rope for op in self.ops if isinstance(op, RopeStore)))

    @property
    def caches(self) -> list[Cache]:
        return [op.cache for op in self.ops if isinstance(op, RopeStore) and op.keys]

    @property
    def states(self) -> list[State]:
        return [op.state for op in self.ops if isinstance(op, CausalConv | DeltaRule)]

    @property
    def collectives(self) -> list[Collective]:
        return [op for op in self.ops if isinstance(op, Collective)]
