"""The conversion jobs, and the models that each writes."""

FEATURE_MODELS = tuple(
    f"features_{name}"
    for name in (
        "to_dense",
        "to_dense_dyn8",
        "concat",
        "shape_is_input",
        "one_hot_sum",
        "segment_sum",
        "ragged_mean",
        "weighted_lookup",
        "string_lookup",
    )
)
# LiteRT's wheel cannot run these.
FLEX_FEATURE_MODELS = tuple(
    f"features_flex_{name}"
    for name in ("lookup", "safe_lookup", "matmul", "multi_hot", "ragged_pad", "integer_lookup")
)


def _variants(stem: str, *suffixes: str) -> tuple[str, ...]:
    return tuple(f"{stem}_{suffix}" for suffix in suffixes)


# A job is "module.function" in this package.
JOBS = {
    "random_weights.features": FEATURE_MODELS,
    "random_weights.keras_lstm": ("keras_lstm",),
    "random_weights.keras_mobilenet_v3": ("keras_mobilenet_v3_dyn8",),
    "pretrained.minilm": _variants("minilm", "f32", "dyn8", "dyn4", "dyn4_block32"),
    "pretrained.minilm_pruned": _variants("minilm_pruned80", "f32", "dyn8"),
    "pretrained.resnet18": _variants("resnet18", "f32", "dyn8", "int8"),
    "pretrained.resnet18_pruned": _variants("resnet18_pruned80", "f32", "int8"),
    "pretrained.dinov2": _variants("dinov2_small", "f32", "dyn8"),
    "pretrained.whisper": _variants("whisper_tiny_encoder", "f32", "dyn8"),
    "pretrained.smollm2": ("smollm2_135m_dyn8",),
}
