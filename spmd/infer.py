"""`python -m spmd.infer`"""

from spmd.cli.command import command, execute
from spmd.cli.prompt import PromptSettings
from spmd.engine.settings import ModelSettings, SamplingSettings

app = command("python -m spmd.infer")


@app.default
def infer(
    *,
    model: ModelSettings = ModelSettings(),
    prompts: PromptSettings = PromptSettings(),
    sampling: SamplingSettings = SamplingSettings(),
    json: bool = False,
    stats: bool = False,
) -> None:
    """Answer a prompt, or chat, with a model split over all ranks.

    ```
    python -m spmd.infer --prompt "Why is the sky blue?"
    mpirun -np 8 --hostfile hosts python -m spmd.infer --model model.h5
    ```

    Parameters
    ----------
    json
        Print one JSON object for each answer, in place of text.
    stats
        Print each token's compute time, sync time and traffic.
    """
    from spmd.cli.conversation import Conversation
    from spmd.cli.job import job, lead

    with job() as world:
        with world.together():
            prompt = prompts.read() if world.is_root else None
        conversation = Conversation(prompts, sampling, json, stats)
        lead(world, model, lambda runner: conversation.hold(runner, prompt))


if __name__ == "__main__":
    execute(app)
