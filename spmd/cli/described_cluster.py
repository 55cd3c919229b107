"""The flags that describe a cluster to `spmd.plan`, so that it can plan without running on it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from cyclopts.validators import Number

from spmd.errors import UserError

if TYPE_CHECKING:
    from spmd.topology.cluster import Cluster

Microseconds = Annotated[float | None, Parameter(validator=Number(gte=1e-3, lte=1e9))]


@Parameter(name="*", group="A described cluster")
@dataclass(frozen=True, kw_only=True)
class DescribedCluster:
    ranks: Annotated[int | None, Parameter(validator=Number(gte=1, lte=1024))] = None
    """Plan for this many single-board computers, with one rank on each."""
    link: str | None = None
    """The speed of their network, such as 100mbit or 2.5gbit. Default: 1gbit."""
    latency_us: Microseconds = None
    """The time of one small message between two of them. Default: 100."""
    message_us: Microseconds = None
    """A host's processor time to send one message and to receive one. Default: 40."""
    memory: str | None = None
    """The memory that spmd may use on each, such as 8G. Default: enough."""
    cluster: Path | None = None
    """A TOML file that describes the machines. There are examples in hostfiles/."""

    def cluster_or_none(self) -> "Cluster | None":
        from spmd.topology.cluster_file import Machines, build_cluster, read_cluster

        given = {name: value for name, value in asdict(self).items() if value is not None}
        if given.pop("cluster", None) and given:
            names = " and ".join(f"--{name.replace('_', '-')}" for name in given)
            raise UserError(f"--cluster describes the machines; leave out {names}")
        if not given:
            return read_cluster(self.cluster) if self.cluster else None
        machines = Machines(count=given.pop("ranks", 1), **given)
        try:
            return build_cluster([machines])
        except ValueError as error:
            raise UserError(str(error)) from None
