"""`spmd-repack`"""

import signal
import sys
from pathlib import Path

from spmd.cli.command import command, execute, print_error
from spmd.comm.environment import launch_rank
from spmd.engine.settings import Quant
from spmd.io.errors import UserError

app = command("spmd-repack")
app.usage = "Usage: spmd-repack SOURCE OUT.h5 [OPTIONS]"


@app.default
def repack(source: str, out: Path, /, *, quant: Quant | None = None) -> None:
    """Convert a model, once, for any number of ranks.

    ```
    spmd-repack HuggingFaceTB/SmolLM2-1.7B-Instruct smol.h5 --quant q4_0
    spmd-repack ./checkpoint model.h5
    ```

    Parameters
    ----------
    source
        A hub id, or a folder of safetensors files.
    out
        The model file to write.
    quant
        The weight format. Default: q8_0.
    """
    from spmd.io import repack
    from spmd.io.cache import DEFAULT_QUANT, open_source

    # A slip of the hand must not replace a folder or one of the source's own files.
    if out.exists() and (out.suffix.lower() != ".h5" or not out.is_file()):
        raise UserError(f"{out} exists and is not a .h5 file; choose another name")
    repack.repack(open_source(source), out, quant or DEFAULT_QUANT)
    print(f"Wrote {out} ({out.stat().st_size / 1e6:.0f} MB).", file=sys.stderr)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if not launch_rank():
            execute(app)
    except UserError as error:
        print_error(str(error))
        sys.exit(1)
    except KeyboardInterrupt:
        print("\nspmd: interrupted", file=sys.stderr)
        sys.exit(130)


if __name__ == "__main__":
    main()
