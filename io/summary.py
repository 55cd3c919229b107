"""A model file described for people."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import asdict

from spmd.io.mixes import count_weights
from spmd.io.model_file import Manifest
from spmd.models.layers.sublayer import Sublayer


def summarise(manifest: Manifest) -> dict[str, str]:
    header, spec = manifest.header, manifest.spec
    sizes = header.bytes_by_format()
    weights, sampling = count_weights(spec), asdict(header.text.sampling)
    source, revision, adapter = manifest.provenance
    by_default = f", {spec.safe_context} by default" if spec.safe_context else ""
    return {
        "family": spec.family,
        "weights": f"{weights / 1e6:,.0f} million, {8 * sizes.total() / weights:.2f} bits each",
        "quant": header.describe_quant(),
        "formats": ", ".join(f"{name} {size / 1e6:.1f} MB" for name, size in sizes.most_common()),
        "layers": f"{len(spec.layers)}, {spec.hidden} wide",
        "attention": _tally(layer.attention for layer in spec.layers),
        "ffn": _tally(layer.ffn for layer in spec.layers),
        **({"multi-token head": "yes"} if spec.mtp else {}),
        "vocabulary": f"{spec.vocabulary}, {'tied' if spec.lm_head.tied else 'untied'}",
        "context": f"{spec.context}{by_default}",
        "chat template": "yes" if header.text.chat_template else "no",
        "stop ids": ", ".join(map(str, header.text.stop_ids)),
        "sampling": ", ".join(
            f"{key} {list(value)}" if isinstance(value, tuple) else f"{key} {value:g}"
            for key, value in sampling.items()
            if value != ()
        ),
        "source": " at ".join(filter(None, (source, revision))) or "not recorded",
        **({"adapter": adapter} if adapter else {}),
        "format version": str(manifest.version),
        "content id": manifest.content_id,
    }


def _tally(sublayers: Iterable[Sublayer | None]) -> str:
    counts = Counter(each.layer.describe() if each else "none" for each in sublayers)
    return "; ".join(f"{count} x {text}" for text, count in counts.items())
