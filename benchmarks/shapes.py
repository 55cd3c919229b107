"""Real models' configs, cut down to fit a small machine."""

import json
from pathlib import Path
from typing import Any

from spmd.models.families.registry import family_of_config
from spmd.models.family import Family, SourceHints

MTP_FIELDS = "mtp_num_hidden_layers", "num_nextn_predict_layers"


def first_layers(keys: dict[str, Any], count: int, layers: int) -> dict[str, Any]:
    """Returns the lists that have an entry for each of `count` layers, cut short."""
    return {k: v[:layers] for k, v in keys.items() if isinstance(v, list) and len(v) == count}


def read_family(folder: Path, layers: int | None, vocabulary: int | None = None) -> Family:
    """A model of fewer layers has no multi-token head."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    if layers:
        text |= first_layers(text, text["num_hidden_layers"], layers)
        text |= {"num_hidden_layers": layers} | dict.fromkeys(MTP_FIELDS, 0)
    if vocabulary:
        text["vocab_size"] = vocabulary
    return family_of_config(config["model_type"]).from_config(config, SourceHints())
