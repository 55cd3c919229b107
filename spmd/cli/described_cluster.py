"""The flags that describe a cluster to `spmd.plan`, so that it can plan without running on it."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from cyclopts.validators import Number

from spmd.errors import UserError

if TYPE_CHECKING:
    from spmd.topology.cluster import Cluster


@Parameter(name="*", group="A described cluster")
@dataclass(frozen=True, kw_only=True)
class DescribedCluster:
    ranks: Annotated[int | None, Parameter(validator=Number(gte=1, lte=1024))] = None
    """Plan for this many single-board computers, with one rank on each."""
    link: str | None = None
    """The speed of their network, such as 100mbit or 2.5gbit. Default: 1gbit."""
    memory: str | None = None
    """The memory that spmd may use on each, such as 8G. Default: enough."""
    cluster: Path | None = None
    """A TOML file that describes the machines. There are examples in hostfiles/."""

    def cluster_or_none(self) -> "Cluster | None":
        from spmd.topology.cluster_file import Machines, build_cluster, read_cluster

        has_flags = any(each is not None for each in (self.ranks, self.link, self.memory))
        if self.cluster and has_flags:
            raise UserError(
                "--cluster describes the machines; leave out --ranks, --link and --memory"
            )
        if not has_flags:
            return read_cluster(self.cluster) if self.cluster else None
        machines = Machines(count=self.ranks or 1, memory=self.memory, link=self.link or "1gbit")
        try:
            return build_cluster([machines])
        except ValueError as error:
            raise UserError(str(error)) from None
