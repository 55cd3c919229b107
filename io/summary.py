"""A model file described for people."""

from collections import Counter
from collections.abc import Iterable

from spmd.io.mixes import count_weights
from spmd.io.model_file import FORMAT_VERSION, Manifest
from spmd.io.spec import Attention, FeedForward, Linear, Mixture


def summarise(manifest: Manifest) -> dict[str, str]:
    header, spec = manifest.header, manifest.spec
    sizes = header.bytes_by_format()
    weights, sampling = count_weights(spec), header.text.sampling
    by_default = f", {spec.safe_context} by default" if spec.safe_context else ""
    return {
        "family": spec.family,
        "weights": f"{weights / 1e6:,.0f} million, {8 * sizes.total() / weights:.2f} bits each",
        "quant": header.quant,
        "formats": ", ".join(f"{name} {size / 1e6:.1f} MB" for name, size in sizes.most_common()),
        "layers": f"{len(spec.layers)}, {spec.hidden} wide, with heads of {spec.head_dim}",
        "attention": _tally(layer.attention for layer in spec.layers),
        "ffn": _tally(layer.ffn for layer in spec.layers),
        "vocabulary": f"{spec.vocabulary}, {'tied' if spec.tied else 'untied'}",
        "context": f"{spec.context}{by_default}",
        "chat template": "yes" if header.text.chat_template else "no",
        "stop ids": ", ".join(map(str, header.text.stop_ids)),
        "sampling": ", ".join(
            f"{key} {getattr(sampling, key):g}" for key in sampling.__struct_fields__
        ),
        "format version": str(FORMAT_VERSION),
        "content id": manifest.content_id,
    }


def _tally(halves: Iterable[Attention | FeedForward | Mixture | Linear | None]) -> str:
    return "; ".join(f"{count} x {text}" for text, count in Counter(map(_describe, halves)).items())


def _describe(half: Attention | FeedForward | Mixture | Linear | None) -> str:
    match half:
        case Attention(heads, kv_heads, window):
            return f"{heads} heads, {kv_heads} KV" + (f", window {window}" if window else "")
        case FeedForward(width):
            return f"{width} wide"
        case Mixture(width, experts, active):
            return f"{active} of {experts} experts, {width} wide"
    return "linear" if half else "none"
