"""Real models' configs, cut down to fit a small machine."""

import json
from pathlib import Path

from spmd.models.families.registry import family_of_config
from spmd.models.family import Family, SourceHints


def read_family(folder: Path, layers: int | None, vocabulary: int | None = None) -> Family:
    """A model of fewer layers has no multi-token head."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    if layers:
        text |= {"num_hidden_layers": layers, "layer_types": None, "mtp_num_hidden_layers": 0}
    if vocabulary:
        text["vocab_size"] = vocabulary
    return family_of_config(config["model_type"]).from_config(config, SourceHints())
