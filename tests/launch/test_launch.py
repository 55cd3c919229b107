"""`spmd-launch`, as far as one host shows it."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from spmd.errors import UserError
from spmd.launch.host_tasks import HostInfo, Interface
from spmd.launch.hostfile import allocated_hosts, fill_slots, read_hostfile
from spmd.launch.remote import common_networks
from support import jobs

EXAMPLES = jobs.HERE.parents[1] / "hostfiles"


@pytest.mark.parametrize(
    "text",
    [
        "a slots=2\nMe@b.lan\n10.0.0.3 slots=1",
        "\ufeff# Mine\r\n\r\n  A\tSlots = 2  max_slots=4 # x\r\nMe@B.lan:1\r\n10.0.0.3\r\nd:0",
        "a\nMe@b.lan:ifhn=b-eth0\na\n10.0.0.3:1 ifhn=x",
    ],
)
def test_hostfiles_as_people_type_them(tmp_path, text):
    (tmp_path / "hosts").write_bytes(text.encode())
    assert list(read_hostfile(tmp_path / "hosts").items()) == [
        ("a", 2),
        ("Me@b.lan", 1),
        ("10.0.0.3", 1),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a\n-oProxyCommand=x", "line 2: .* is not a host name"),
        (b"a;touch", "is not a host name"),
        (b"$(a)", "is not a host name"),
        (b"a b", "one host a line"),
        (b"a slots=two", "must be a number"),
        (b"a:99999999999999", "must be a number"),
        (b"# none", "names no host"),
        ("a".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_hostfiles(tmp_path, content, cause):
    (tmp_path / "hosts").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_hostfile(tmp_path / "hosts")


def test_examples_and_allocations(monkeypatch):
    assert sum(read_hostfile(EXAMPLES / "mpich").values()) == 4
    assert fill_slots({"a": 4, "b": 1, "c": 4}, 6) == {"a": 3, "b": 1, "c": 2}
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[1-3]")
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", "4(x2),1")
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: "n1\nn2\nn3\n")
    assert allocated_hosts() == {"n1": 4, "n2": 4, "n3": 1}


def test_the_wired_network_that_all_hosts_are_on_is_chosen():
    def host(n, is_wired=True):
        ports = [
            Interface("docker0", "172.17.0.1", "172.17.0.0/16", False, 10000),
            Interface("wlan0", f"192.168.1.{n}", "192.168.1.0/24", True, 0),
            Interface("eth0", f"10.0.0.{n}", "10.0.0.0/24", False, 1000),
        ]
        return HostInfo("", ports[: 2 + is_wired])

    assert common_networks([host(1), host(2)]) == ["10.0.0.0/24", "192.168.1.0/24"]
    assert common_networks([host(1), host(2), host(3, is_wired=False)]) == ["192.168.1.0/24"]


def test_a_dry_run_shows_no_secret_and_quotes_paths():
    start = [jobs.LAUNCH, "--hostfile", EXAMPLES / "home-cluster", "-np", "3", "--dry-run"]
    for command in (
        ["serve", "--api-key", "sesame"],
        ["my.py", "--hf-token=sesame", "--key", "sesame"],
    ):
        line = jobs.run([*start, *command, "--model", "$(a) b.h5"], HF_TOKEN="sesame").stdout
        assert "sesame" not in line and "node1:1,node2:1,node3:1 " in line
        assert shlex.split(line)[-1] == "$(a) b.h5"


def test_text_and_paths_reach_the_ranks_as_they_are(model_file, tmp_path):
    model = shutil.copy(model_file(), tmp_path / "a 'b' $(c);.h5")
    flags = (
        "--model",
        model,
        "--json",
        "--max-tokens",
        "1",
        "--raw",
        "--prompt",
        ":",
    )
    done = jobs.run([jobs.LAUNCH, "-np", "2", "infer", *flags])
    assert json.loads(done.stdout)["prompt_token_ids"] == [25] and "\x02" not in done.stderr


def test_a_mistake_is_not_tried_again():
    command = [jobs.LAUNCH, "-np", "2", "--restarts", "3", "infer", "--model", "absent.h5"]
    assert "does not exist" in jobs.refusal(command)
    assert "for its own" in jobs.refusal([jobs.LAUNCH, "infer", "--stop", "--mca"])
    assert "is not infer" in jobs.refusal([jobs.LAUNCH, "imfer"])


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        ("echo No route >&2; exit 255", "far does not answer (No route)"),
        ("exit 127", "far has no spmd"),
        ("echo 'spmd-host=[\"0.0\", [], []]'", "far has spmd 0.0"),
    ],
)
def test_hosts_are_checked_first(tmp_path, agent, cause):
    (tmp_path / "hosts").write_text("localhost\nfar\n")
    flags = "--hostfile", tmp_path / "hosts", "--ssh", shlex.join(["sh", "-c", agent])
    assert cause in jobs.refusal([jobs.LAUNCH, *flags, "doctor"])


@pytest.mark.parametrize(
    ("mpirun", "library"), [("openmpi", "libmpi.so.40"), ("mpich", "libmpich.so.12")]
)
def test_debians_own_mpis(model_file, tmp_path, mpirun, library):
    """In an environment that has all of this one's packages but Open MPI's programs."""
    if not (real := shutil.which(f"mpirun.{mpirun}")):
        jobs.lacks(f"Debian's {mpirun}")
    (found,) = Path("/usr/lib").glob(f"*/{library}")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "mpirun").symlink_to(real)
    (tmp_path / "bin" / "hydra_pmi_proxy").symlink_to("/usr/bin/hydra_pmi_proxy")
    (tmp_path / "bin" / "python").symlink_to(sys.executable)
    (tmp_path / "lib").symlink_to(Path(sys.prefix, "lib"))
    shutil.copy(Path(sys.prefix, "pyvenv.cfg"), tmp_path)
    start = [tmp_path / "bin" / "python", jobs.LAUNCH, "-np", "2", "infer", "--json", "--exact"]
    flags = "--prompt", "hi", "--seed", "1", "--max-tokens", "20", "--plan", "tensor"
    link = tmp_path / library.replace("mpich", "mpi")  # as the manual says
    link.symlink_to(found)
    paths = {"MPI4PY_LIBMPI": str(link), "LD_LIBRARY_PATH": str(tmp_path)}
    done = jobs.run([*start, "--model", model_file(), *flags], **paths)
    answer, (expected,) = json.loads(done.stdout), jobs.infer(model_file(), *flags)
    assert len(answer["ranks"]) == 2 and answer["token_ids"] == expected["token_ids"]
    assert done.stderr.startswith(str(tmp_path))
    assert jobs.run([*start[:4], jobs.HERE / "print_ports.py"], **paths).stdout == "[[], []]\n"
