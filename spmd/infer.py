"""`python -m spmd.infer`"""

from json import dumps, loads

from spmd.cli.batch_flags import BatchSettings
from spmd.cli.command import command, execute
from spmd.cli.prompt import PromptSettings
from spmd.config import ModelSettings, SamplingSettings
from spmd.errors import UserError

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
            if prompt is None and not batch.input and world.is_root and (prompts.n or 1) > 1:
                raise UserError("a chat has one answer for each turn; --n needs a prompt")
            fields = prompts.fields() if world.is_root else {}
        # Only rank 0 need have the files that the flags name.
        fields = loads(world.share(dumps(fields), str))
        with world.together():
            defaults = GenerationRequest(sampling=sampling).changed(fields)
        if batch.input:
            from spmd.cli.batch_run import run_batch

            run_batch(world, model, batch, defaults, json)
        else:
            conversation = Conversation(defaults, json, stats)
            lead(world, model, lambda runner: conversation.run(runner, prompt))


if __name__ == "__main__":
    execute(app)
