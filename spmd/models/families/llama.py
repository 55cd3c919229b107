"""Llama 2 and 3, and the many models of the same architecture."""

from msgspec.structs import replace

from spmd.models.family import Family
from spmd.models.spec import ModelSpec

# GGUF and .m files store a Mistral as a Llama, without its window. The rope base tells the
# generations that had one: Mistral-7B-v0.1 with its offspring, and Ministral-8B.
LOST_WINDOWS = {1e4: 4096, 1e8: 32768}


class Llama(Family, kw_only=True):
    model_type = "llama"
    gguf_architecture = "llama"

    def spec(self) -> ModelSpec:
        spec = super().spec()
        window = LOST_WINDOWS.get(self.rope_base, spec.context)
        if self.hints.is_converted and not self.rope_scaling and window < spec.context:
            return replace(spec, safe_context=window)
        return spec
