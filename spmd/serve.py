"""`python -m spmd.serve`"""

from spmd.cli.command import command, execute
from spmd.config import ModelSettings, SamplingSettings
from spmd.server.settings import ServerSettings

app = command("python -m spmd.serve")


@app.default
def serve(
    *,
    model: ModelSettings = ModelSettings(),
    server: ServerSettings = ServerSettings(),
    sampling: SamplingSettings = SamplingSettings(),
    json: bool = False,
) -> None:
    """Serve OpenAI's API, and a chat page, from rank 0. Sampling flags give requests' defaults.

    ```
    mpirun -np 8 --hostfile hosts python -m spmd.serve --model model.h5
    SPMD_API_KEY=secret python -m spmd.serve --host 0.0.0.0 --port 8000
    ```

    Parameters
    ----------
    json
        Print the server's address as a JSON object, once it is ready.
    """
    from spmd.cli.job import job
    from spmd.cli.serving import serve_model

    with job(model.rank.timeout) as world:
        serve_model(world, model, server, sampling, json)


if __name__ == "__main__":
    execute(app)
