"""Runs `spmd.serve`. Every rank calls it, and rank 0 has the HTTP server."""

import json
from pathlib import Path

from spmd.cli.display import say
from spmd.cli.job import lead
from spmd.cli.prompt import template_variables
from spmd.config import ModelSettings, SamplingSettings
from spmd.distributed.world import World
from spmd.engine.engine import Engine
from spmd.executor.runner import Runner
from spmd.io.sources.hub_names import hub_name
from spmd.planner.workload import Workload
from spmd.server.settings import ServerSettings


def serve_model(
    world: World,
    model: ModelSettings,
    server: ServerSettings,
    sampling: SamplingSettings,
    as_json: bool,
) -> None:
    with world.together():
        sampling.check()
        kwargs = template_variables(server.template_arg)
        if world.is_root:
            from spmd.protocol.request_parser import RequestParser
            from spmd.server.api import Api  # imported here, to save the other ranks' memory
            from spmd.server.listener import Listener

            listener = Listener(server)
            world.shutdown.hooks.append(listener.close)

    def work(runner: Runner) -> None:
        engine, on_hub = Engine(runner), hub_name(model.model)
        name = on_hub.label if on_hub else Path(model.model).name.removesuffix(".h5")
        name = server.served_model_name or name
        parser = RequestParser(engine.prompts, runner.manifest.header.text, sampling, kwargs)
        listener.api = api = Api(engine, parser, name, server.queue, listener.loop)
        world.shutdown.hooks.append(lambda _: api.async_engine.stop())
        say(f"Serving {name} at {listener.url}")
        if as_json:
            print(json.dumps({"url": listener.url, "model": name}), flush=True)
        api.async_engine.run()

    workload = Workload(sequences=server.batch, is_server=True)
    lead(world, model, work, workload, stops_on_signal=True)
    if world.is_root:
        say("spmd: stopped")
