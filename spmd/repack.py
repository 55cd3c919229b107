"""`spmd-repack`"""

import sys
from pathlib import Path

from spmd.cli.command import command, execute_alone
from spmd.config import RepackSettings
from spmd.errors import UserError
from spmd.io.output_file import check_replaceable

# HDF5's signature and then our header, which even a model that is cut short still has.
MODEL_SIGNATURE = rb'\A\x89HDF.*\{"spec":\{"'

app = command("spmd-repack")
app.usage = "Usage: spmd-repack SOURCE OUT.h5 [OPTIONS] | --info FILE | --verify FILE"


@app.default
def repack(
    source: str | None = None,
    out: Path | None = None,
    /,
    *,
    settings: RepackSettings = RepackSettings(),
    info: Path | None = None,
    verify: Path | None = None,
) -> None:
    """Convert a model, once, for any number of ranks.

    ```
    spmd-repack HuggingFaceTB/SmolLM2-1.7B-Instruct smol.h5 --quant q4
    spmd-repack Qwen/Qwen3-8B small.h5 --quant q2 --calibrate sample.txt
    spmd-repack Qwen3-8B-Q4_K_M.gguf qwen.h5
    spmd-repack unsloth/Qwen3-8B-GGUF:Q4_K_M qwen.h5
    spmd-repack llama.m llama.h5 --tokenizer llama.t
    ```

    Parameters
    ----------
    source
        A Hub name (OWNER/REPO, with :QUANT, /FILE.gguf or @REVISION; or a URL), a folder
        of safetensors files, a .gguf file or a .m file.
    out
        The model file to write.
    info
        Describe a model file.
    verify
        Check a model file against its checksums.
    """
    if (source or not (info or verify)) and not (source and out):
        raise UserError("give SOURCE and OUT.h5, or --info FILE, or --verify FILE. See --help.")
    from spmd.io import model_file, summary

    if source and out:
        _convert(source, out, settings)
    if info:
        for label, text in summary.summarise(model_file.Manifest.read(info)).items():
            print(f"{label:16}{text}")
    if verify:
        model_file.verify(verify)
        print(f"{verify} is intact.")


def _convert(source: str, out: Path, settings: RepackSettings) -> None:
    from spmd.calibration.choice import choose_calibration
    from spmd.io.repack import repack
    from spmd.io.sources.opening import open_source

    # A mistyped name must not replace a folder or one of the source's own files.
    if out.exists() and (out.suffix.lower() != ".h5" or not out.is_file()):
        raise UserError(f"{out} exists and is not a .h5 file; choose another name")
    check_replaceable(out, MODEL_SIGNATURE, "model")
    calibration = choose_calibration(settings.calibrate, settings.imatrix)
    opened = open_source(source, settings.tokenizer, settings.rope_theta, settings.lora)
    repack(opened, out, settings.quant, calibration.open(opened) if calibration else None)
    print(f"Wrote {out} ({out.stat().st_size / 1e6:.0f} MB).", file=sys.stderr)


def main() -> None:
    execute_alone(app)


if __name__ == "__main__":
    main()
