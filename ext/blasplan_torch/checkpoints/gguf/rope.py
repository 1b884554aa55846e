"""A file's RoPE. transformers reads only its base, and drops any scaling."""

import numpy as np

from ...formats.layer import one_of
from .settings import Options, Settings

TENSORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
_LENGTH = "original_max_position_embeddings"


def _divided(s: Settings, theta: float) -> Options:
    """The file has a divisor for each frequency. Llama 3's formula is named, if it gives them."""
    factors = s.numbers("rope_freqs.weight")
    turns = 8192 / (2 * np.pi) / theta ** np.linspace(0, 1, len(factors), endpoint=False)
    kept = np.clip((turns - 1) / 3, 0, 1)
    if np.allclose(factors, 1 / (kept + (1 - kept) / max(factors)), rtol=1e-4):
        bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, _LENGTH: 8192}
        return {"rope_type": "llama3", "factor": max(factors), **bands}
    same = {"short_factor": factors, "long_factor": factors, _LENGTH: s.count("context_length")}
    return {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0, **same}


def _scaling(s: Settings, theta: float) -> Options:
    factor = s("rope.scaling.factor", s("rope.scale_linear", 1.0)) or 1.0
    kind = s("rope.scaling.type", "linear" if factor != 1 else "none")
    one_of(kind, f"{s.prefix}rope.scaling.type", ("none", "linear", "yarn", "longrope"))
    length = s("rope.scaling.original_context_length", s("context_length", None))
    if s.has("rope_freqs.weight"):
        one_of(kind, f"{s.prefix}rope.scaling.type beside rope_freqs.weight", ("none",))
        return _divided(s, theta)
    if kind == "longrope" or s.has("rope_factors_long.weight"):
        return {
            "rope_type": "longrope",
            "factor": s.count("context_length") / length,
            "attention_factor": s("rope.scaling.attn_factor", 1.0),
            _LENGTH: length,
            **{f"{x}_factor": s.numbers(f"rope_factors_{x}.weight") for x in ("long", "short")},
        }
    if kind == "yarn":
        names = {"attn_factor": "attention_factor"} | {x: x for x in ("beta_fast", "beta_slow")}
        given = {ours: s(f"rope.scaling.yarn_{x}", None) for x, ours in names.items()}
        given["truncate"] = s("rope.scaling.yarn_truncate", s.file.architecture != "gpt-oss")
        given |= {"rope_type": kind, "factor": factor, _LENGTH: length}
        return {name: x for name, x in given.items() if x is not None}
    return {"rope_type": kind, "factor": factor} if kind == "linear" else {"rope_type": "default"}


def parameters(s: Settings, may_be_partial: bool = False) -> Options:
    theta, width = s("rope.freq_base", 10000.0), s.head_dim
    rope = {"rope_theta": theta, **_scaling(s, theta)}
    if may_be_partial:
        return rope | {"partial_rotary_factor": s.count("rope.dimension_count", width) / width}
    s.expect("rope.dimension_count", width)
    return rope
