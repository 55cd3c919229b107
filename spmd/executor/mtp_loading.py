"""Binding one rank's share of an MTP head, beside its share of the target model."""

from collections.abc import Callable
from dataclasses import replace

from spmd.comm.communicator import MpiCommunicator
from spmd.distributed.mailbox import Mailbox
from spmd.executor.mtp_inputs import HiddenStates
from spmd.executor.mtp_worker import BoundHead, VocabularySlice
from spmd.io.parts import Part
from spmd.kernels import ops
from spmd.kernels.backend import Backend, Capacity, Executable, Weights
from spmd.parallel.builder import build_program
from spmd.parallel.mtp import MtpPlan
from spmd.parallel.shard import Shard
from spmd.sampling.distributed_sampler import DistributedSampler


class MtpBinder:
    def __init__(
        self, backend: Backend, map_weights: Callable[[list[Part]], Weights], capacity: Capacity
    ) -> None:
        """`capacity` is the target's, with a slot for each sequence that may run."""
        self._backend, self._map_weights, self._capacity = backend, map_weights, capacity

    def bind(
        self,
        plan: MtpPlan,
        target: Shard,
        executable: Executable,
        weights: Weights,
        communicator: MpiCommunicator,
        mailbox: Mailbox,
    ) -> BoundHead | None:
        """The other arguments are the target's. Its `weights` include `MtpParts.joined`."""
        if not (shard := plan.shard(target)):
            return None
        parts, whole, spec = plan.parts(target), build_program(shard), target.header.spec
        assert whole.hidden and communicator.program.hidden
        weights = self._map_weights(parts.apart) if parts.apart else weights
        but_lm_head = (op for op in whole.ops if getattr(op, "out", None) != whole.result)
        program = ops.Program(tuple(but_lm_head), whole.hidden)
        own_communicator = communicator.for_program(program) if program.collectives else None
        pages, sequences = self._capacity.pages[spec.mtp_cache_group], self._capacity.sequences
        capacity = self._capacity._replace(pages=(pages,), outputs=sequences)
        layer = self._backend.bind(program, weights, capacity, own_communicator, executable)
        rows = [part for part in shard.parts() if part.tensor.name == spec.lm_head.role]
        return BoundHead(
            layer,
            [self._slice(part, weights, whole.hidden, layer) for part in rows],
            [self._slice(p, self._map_weights([p]), whole.hidden, layer) for p in parts.reduced],
            own_communicator,
            DistributedSampler(mailbox, shard),
            HiddenStates(spec.hidden, pages, sequences),
            communicator.program.hidden,
            spec.mtp_cache_group,
        )

    def _slice(
        self, part: Part, weights: Weights, hidden: ops.Buffer, beside: Executable
    ) -> VocabularySlice:
        assert part.rows
        logits, rows = replace(hidden, name="logits", width=part.shape[0]), self._capacity.sequences
        program = ops.Program((ops.Matmul(hidden, part.tensor.name, logits),), logits)
        bound = self._backend.bind(program, weights, Capacity(rows, (1,), rows, 1), beside=beside)
        return VocabularySlice(bound, hidden, part.rows.start * part.tensor.rows.unit)
