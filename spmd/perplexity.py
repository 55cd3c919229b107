"""`python -m spmd.perplexity`"""

from dataclasses import replace
from pathlib import Path

from spmd.cli.command import command, execute
from spmd.config import Count, ModelSettings
from spmd.text.limits import read_text_file

WINDOW = 512
app = command("python -m spmd.perplexity")


@app.default
def perplexity(
    *,
    text: Path,
    model: ModelSettings = ModelSettings(),
    reference: str | None = None,
    windows: Count = None,
    json: bool = False,
) -> None:
    """Measure how well a model, as quantised and split, predicts a text. Lower is better.

    The text is cut into whole windows of --context tokens, here 512 by default.

    ```
    mpirun -np 2 python -m spmd.perplexity --model model.h5 --text wiki.test.txt
    python -m spmd.perplexity --model q3.h5 --reference f16.h5 --text wiki.test.txt --windows 16
    ```

    Parameters
    ----------
    text
        A UTF-8 file.
    reference
        Also measure the KL divergence from this model, usually the unquantised one. Its logits
        take 2 bytes of disk for each token of the text and of the vocabulary.
    windows
        Stop after this many windows. Default: all of them.
    json
        Print one JSON object in place of text.
    """
    from json import dumps

    from spmd.cli.job import job, lead
    from spmd.engine.divergence import Reference
    from spmd.engine.perplexity import Windows, cut_windows, score
    from spmd.executor.model_files import reference_settings
    from spmd.executor.runner import Runner
    from spmd.planner.workload import Workload
    from spmd.text.tokenizer import Tokenizer

    def windows_of(runner: Runner) -> Windows:
        tokens = Tokenizer(runner.manifest.read_tokenizer()).encode(content, add_bos=False)
        runner.manifest.spec.check_tokens(tokens)
        return cut_windows(tokens, model.context or min(WINDOW, runner.context), windows)

    def record(runner: Runner) -> None:
        recorded.append(Reference(runner, windows_of(runner)))

    def work(runner: Runner) -> None:
        found, apart = (
            recorded[0].compare(runner) if recorded else (score(runner, windows_of(runner)), None)
        )
        plain = f"perplexity {found.perplexity:.4f} over {found.tokens} tokens"
        if apart:
            plain += f", KL divergence {apart.kl_divergence:.5f}"
            plain += f", same top token {apart.same_top_token:.1%}"
        print(dumps(found._asdict() | (apart._asdict() if apart else {})) if json else plain)

    model, workload = replace(model, draft="none"), Workload(scores_prompts=True)
    recorded: list[Reference] = []
    with job(model.rank.timeout) as world:
        with world.together():
            content = read_text_file(text) if world.is_root else ""
        if reference:
            model, original = reference_settings(world, model, reference, WINDOW)
            lead(world, original, record, workload)
        lead(world, model, work, workload)


if __name__ == "__main__":
    execute(app)
