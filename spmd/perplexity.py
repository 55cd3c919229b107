"""`python -m spmd.perplexity`"""

from dataclasses import replace
from pathlib import Path

from spmd.cli.command import command, execute
from spmd.cli.prompt import read_text_file
from spmd.config import Count, ModelSettings

WINDOW = 512
app = command("python -m spmd.perplexity")


@app.default
def perplexity(
    *, text: Path, model: ModelSettings = ModelSettings(), windows: Count = None, json: bool = False
) -> None:
    """Measure how well a model, as quantised and split, predicts a text. Lower is better.

    The text is cut into whole windows of --context tokens, here 512 by default.

    ```
    mpirun -np 2 python -m spmd.perplexity --model model.h5 --text wiki.test.txt
    ```

    Parameters
    ----------
    text
        A UTF-8 file.
    windows
        Stop after this many windows. Default: all of them.
    json
        Print one JSON object in place of text.
    """
    from json import dumps

    from spmd.cli.job import job, lead
    from spmd.engine.perplexity import score
    from spmd.executor.runner import Runner
    from spmd.planner.workload import Workload
    from spmd.text.tokenizer import Tokenizer

    def work(runner: Runner) -> None:
        tokens = Tokenizer(runner.manifest.read_tokenizer()).encode(content, add_bos=False)
        runner.manifest.spec.check_tokens(tokens)
        found = score(runner, tokens, model.context or min(WINDOW, runner.context), windows)
        plain = f"perplexity {found.perplexity:.4f} over {found.tokens} tokens"
        print(dumps(found._asdict()) if json else plain)

    with job(model.rank.timeout) as world:
        with world.together():
            content = read_text_file(text) if world.is_root else ""
        lead(world, replace(model, draft="none"), work, Workload(scores_prompts=True))


if __name__ == "__main__":
    execute(app)
