"""What a job listens on."""

import shlex
import subprocess

import pytest

from support import jobs

PORTS = jobs.HERE / "print_ports.py"


@pytest.mark.parametrize(
    ("ranks", "variables"), [(None, {}), (2, {}), (2, {"OMPI_MCA_btl": "^ofi"})]
)
def test_ranks_on_one_host_open_no_port(ranks, variables):
    assert (
        jobs.run(jobs.python(PORTS, ranks=ranks), **variables).stdout == f"{[[]] * (ranks or 1)}\n"
    )


def test_nor_do_they_under_the_launcher():
    assert jobs.run([jobs.LAUNCH, "-np", "2", PORTS]).stdout == "[[], []]\n"


@pytest.mark.alone
def test_mpirun_is_held_to_loopback_where_it_can_be():
    with jobs.network([1]):
        on_host = [jobs.TESTNET, "exec", "host0"]
        subprocess.run([*on_host, "ip", "address", "flush", "dev", "eth0"], check=True)
        done = jobs.run([*on_host, jobs.LAUNCH, "-np", "2", PORTS])
    assert "oob_tcp_if_include lo" in done.stderr and done.stdout == "[[], []]\n"


@pytest.mark.alone
@pytest.mark.parametrize(
    ("flags", "tried"), [((), ["10.88.0.1", "10.77.0.1"]), (("--interface", "eth0"), ["10.77.0.1"])]
)
def test_the_launcher_listens_on_one_network_at_a_time(tmp_path, flags, tried):
    """Both hosts are also on a network that looks as good, but joins nothing."""
    (tmp_path / "hosts").write_text("host0\nhost1\n")
    spy = f'ss -Hltnp | grep spmd-launch >>{tmp_path}/seen; exec {jobs.TESTNET} agent "$@"'
    (tmp_path / "agent").write_text(f"#!/bin/sh\n{spy}\n")
    (tmp_path / "agent").chmod(0o755)
    start = jobs.LAUNCH, "--hostfile", tmp_path / "hosts", "--ssh", tmp_path / "agent", *flags
    with jobs.network([1, 1]):
        for n in range(2):
            for line in (
                "link add eth1 type veth peer name loose",
                f"address add 10.88.0.{n + 1}/24 dev eth1",
                "link set loose up",
                "link set eth1 up",
            ):
                subprocess.run(["ip", "-n", f"testnet-host{n}", *shlex.split(line)], check=True)
        done = jobs.run([jobs.TESTNET, "exec", "host0", *start, PORTS])
    seen = (tmp_path / "seen").read_text().splitlines()
    assert [line.split()[3].rpartition(":")[0] for line in seen] == tried
    assert f"oob_tcp_if_include {'eth0' if flags else '10.77.0.0/24'}" in done.stderr
