"""The flags that describe machines which are not here."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from cyclopts.validators import Number

from spmd.errors import UserError

if TYPE_CHECKING:
    from spmd.topology.cluster import Cluster


@Parameter(name="*", group="Machines that are not here")
@dataclass(frozen=True, kw_only=True)
class DescribedCluster:
    ranks: Annotated[int | None, Parameter(validator=Number(gte=1, lte=1024))] = None
    """So many modest boards, with a rank on each."""
    link: str | None = None
    """Their links, such as 100mbit or 2.5gbit. Default: 1gbit."""
    memory: str | None = None
    """What spmd may use on each, such as 8G. Default: enough."""
    cluster: Path | None = None
    """A TOML file that describes them, as those in hostfiles/ do."""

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
