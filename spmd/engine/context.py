"""How long a sequence may be: the model's limit, or what the tightest host's memory holds."""

import logging

from spmd.comm.world import World
from spmd.engine.host import free_memory
from spmd.io.errors import UserError
from spmd.kernels.backend import PAGE
from spmd.kernels.ops import Program

log = logging.getLogger(__name__)
RESERVED_BYTES = 200 << 20  # for each rank's activations and Python


def choose_context(
    world: World, wanted: int | None, trained: int, program: Program, weight_bytes: int
) -> int:
    """All ranks call this together, each with its own program and weights."""
    per_token = world.neighbours.allreduce(sum(cache.bytes_per_token for cache in program.caches))
    spare = free_memory() - world.neighbours.allreduce(weight_bytes + RESERVED_BYTES)
    fits, host = min(world.collect((spare // max(per_token, 1) // PAGE * PAGE, world.host)))
    with world.together():
        if wanted and wanted > trained:
            raise UserError(f"--context {wanted} is more than the model's limit of {trained}")
        if fits < (wanted or PAGE):
            problem = f"only {fits} tokens of context" if fits > 0 else "no context"
            raise UserError(
                f"{host} has memory for {problem} beside its share of the weights; "
                "use more hosts, a smaller --quant or a smaller --context"
            )
    if not wanted and fits < trained and world.is_root:
        log.info("Context cut from %d to %d tokens to fit %s's memory.", trained, fits, host)
    return int(wanted or min(trained, fits))
