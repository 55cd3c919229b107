"""`python -m spmd.infer`"""

from spmd.cli.batch_flags import BatchSettings
from spmd.cli.command import command, execute
from spmd.cli.prompt import PromptSettings, template_variables
from spmd.config import ModelSettings, SamplingSettings

app = command("python -m spmd.infer")


@app.default
def infer(
    *,
    model: ModelSettings = ModelSettings(),
    prompts: PromptSettings = PromptSettings(),
    sampling: SamplingSettings = SamplingSettings(),
    batch: BatchSettings = BatchSettings(),
    json: bool = False,
    stats: bool = False,
) -> None:
    """Answer a prompt, a chat or a file of requests, with a model split over all ranks.

    ```
    python -m spmd.infer --prompt "Why is the sky blue?"
    mpirun -np 8 --hostfile hosts python -m spmd.infer --model model.h5
    python -m spmd.infer --input requests.jsonl --output results.jsonl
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
    from spmd.protocol.generation import GenerationRequest

    with job(model.rank.timeout) as world:
        with world.together():
            prompt = prompts.read() if world.is_root else None
            batch.check(has_prompt=prompt is not None)
            sampling.check()
            variables = template_variables(prompts.template_arg)
        defaults = GenerationRequest(
            system=prompts.system, raw=prompts.raw, template_args=variables, sampling=sampling
        )
        if batch.input:
            from spmd.cli.batch_run import run_batch

            run_batch(world, model, batch, defaults, json)
        else:
            conversation = Conversation(defaults, json, stats)
            lead(world, model, lambda runner: conversation.run(runner, prompt))


if __name__ == "__main__":
    execute(app)
