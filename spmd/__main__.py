"""`spmd`: one command for all the others."""

import sys
from importlib import import_module
from typing import Literal

import cyclopts

from spmd.cli.command import command, execute, execute_alone

COMMANDS = {  # the module of each, and what it does
    "infer": ("spmd.infer", "Answer a prompt, a chat or a file of requests."),
    "serve": ("spmd.serve", "Serve OpenAI's and Anthropic's APIs, and a chat page."),
    "launch": ("spmd.launch.command", "Run one of these commands, or a script, on several hosts."),
    "plan": ("spmd.plan", "Forecast what fits, and how fast it would run."),
    "doctor": ("spmd.doctor", "Check a cluster, and say what to fix."),
    "repack": ("spmd.repack", "Convert a model, once, for any number of ranks."),
    "models": ("spmd.cli.stored_models", "List or remove the models in this host's caches."),
    "bench": ("spmd.bench", "Measure speed."),
    "perplexity": ("spmd.perplexity", "Measure how well a model predicts a text."),
}


def _overview(with_flags: bool) -> cyclopts.App:
    """Returns the app behind the help. Only completion needs each command's flags."""
    app = command("spmd", "Run one language model across several ordinary machines.")
    app.usage = "Usage: spmd COMMAND [MODEL] [OPTIONS]"
    for name, (module, help) in COMMANDS.items():
        own = getattr(import_module(module), "app", None) if with_flags else None
        app.command(own or cyclopts.App(help=help), name=name)
    app.command(completion)
    return app


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print a shell's script for tab completion."""
    print(_overview(with_flags=True).generate_completion(prog_name="spmd", shell=shell))


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        execute(_overview(with_flags=False))
        return
    name = sys.argv.pop(1)
    module = import_module(COMMANDS[name][0])
    if name == "launch":
        module.main()
        return
    module.app.usage = module.app.usage.replace(module.app.name[0], f"spmd {name}")
    (execute_alone if name in ("repack", "models") else execute)(module.app)


if __name__ == "__main__":
    main()
