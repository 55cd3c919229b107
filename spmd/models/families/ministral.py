"""Ministral-8B: a Mistral whose `layer_types` alternate. Its GGUF is stored as a Llama's."""

from spmd.models.families.mistral import Mistral


class Ministral(Mistral, kw_only=True):
    model_type = "ministral"
