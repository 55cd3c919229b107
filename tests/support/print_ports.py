"""On every rank of a job: prints the addresses beyond loopback that any rank has opened."""

import ipaddress

import psutil

from spmd.cli.job import job


def addresses():
    sockets = [each.laddr for each in psutil.Process().net_connections() if each.laddr]
    return {tuple(each) for each in sockets if not ipaddress.ip_address(each.ip).is_loopback}


inherited = addresses()  # MPICH's mpirun leaks its own socket to the ranks
with job() as world:
    own = sorted(addresses() - inherited)
    everyone = world.collect(own, list)
    if world.is_root:
        print(everyone)
