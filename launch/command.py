"""`spmd-launch`"""

import argparse
import os
import sys
from pathlib import Path
from typing import NoReturn

from spmd.cli.command import INTERRUPTED, print_error
from spmd.errors import UserError

AGENT_VARIABLE = "PRTE_MCA_plm_ssh_agent"  # mpirun's own, which it reads for itself
EXAMPLES = """examples:
  spmd-launch -np 2 infer --prompt "Why is the sky blue?"
  spmd-launch --hostfile hosts doctor
  spmd-launch --hostfile hosts --restarts 3 serve --model model.h5
  spmd-launch --hostfile hosts my_script.py"""


class _Parser(argparse.ArgumentParser):
    """Unlike the other commands' parser, it takes `-np` and leaves COMMAND's own flags alone."""

    def error(self, message: str) -> NoReturn:
        print_error(f"{message}. See --help.")
        sys.exit(2)


def _parser() -> _Parser:
    parser = _Parser(
        prog="spmd-launch",
        usage="spmd-launch [OPTIONS] COMMAND ...",
        description="Check the hosts, and run a command on them under mpirun.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--hostfile",
        type=Path,
        metavar="FILE",
        help="the hosts; default: the Slurm allocation, or this host",
    )
    add("-np", "-n", "--np", type=int, metavar="N", help="ranks; default: one for each slot")
    add("--restarts", type=int, default=0, metavar="N", help="restarts after a rank is lost")
    add(
        "--interface",
        metavar="NAME",
        help="a network interface or a subnet; default: the best that all hosts share",
    )
    add("--ssh", metavar="COMMAND", help="how to reach a host, such as 'ssh -p 8022'")
    add("--dry-run", action="store_true", help="print the mpirun line, and contact no host")
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    """Flags may be on either side of one of spmd's commands. All after a script are its own."""
    from spmd.launch.program import COMMANDS, attach_values

    parser = _parser()
    help = "infer, serve, plan, ... or a script, followed by its own flags"
    parser.add_argument("command", nargs=argparse.REMAINDER, help=help)
    flags, unknown = parser.parse_known_args(joined := attach_values(words))
    given = [*unknown, *flags.command]
    name = next((each for each in (given if unknown else given[:1]) if each in COMMANDS), None)
    if not name or {"--help", "-h"} & {*given}:
        return parser.parse_args(words)
    flags, own = _parser().parse_known_args(joined)
    start = own.index(name)
    flags.command = [*own[start:], *own[:start]]
    return flags


def launch(flags: argparse.Namespace) -> int:
    from spmd.launch.hostfile import MAX_SLOTS, allocated_hosts, read_hostfile
    from spmd.launch.program import read_program
    from spmd.launch.remote import Remote
    from spmd.launch.supervisor import Supervisor

    if flags.restarts < 0 or (flags.np is not None and not 1 <= flags.np <= MAX_SLOTS):
        raise UserError(f"-np must be from 1 to {MAX_SLOTS}, and --restarts at least 0")
    program = read_program(flags.command[flags.command[:1] == ["--"] :])
    allocated = allocated_hosts()
    slots = read_hostfile(flags.hostfile) if flags.hostfile else allocated
    slots = slots or {"localhost": flags.np or 1}
    if (ranks := flags.np or sum(slots.values())) > sum(slots.values()):
        raise UserError(f"-np {ranks} is more than the {sum(slots.values())} slots of the hosts")
    agent = flags.ssh or os.environ.get(AGENT_VARIABLE)
    remote = Remote(agent, is_allocated=bool(allocated))
    supervisor = Supervisor(slots, ranks, program, remote, flags.ssh, flags.interface)
    if flags.dry_run:
        supervisor.dry_run()
        return 0
    return supervisor.run(flags.restarts)


def main() -> None:
    try:
        sys.exit(launch(_parse(sys.argv[1:])))
    except (UserError, OSError) as error:
        print_error(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        sys.stderr.write(INTERRUPTED)
        sys.exit(130)
