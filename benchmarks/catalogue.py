"""The families of models that speed is reported for, and where their files and inputs are."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from models.convert.catalogue import FEATURE_MODELS
from models.convert.inputs import sparse_features
from relay_sparse.frontends.model import SignatureDef
from relay_sparse.runtime.array_files import match_inputs
from relay_sparse.tools.conformance import samples

# A name, its title, and its models. "NAME:KEY" is the signature KEY of NAME.tflite.
FAMILIES = {
    "pruned-float": (
        "Pruned, float",
        "pose_detection face_detection_full_range_sparse minilm_pruned80_f32 resnet18_pruned80_f32",
    ),
    "pruned-8bit": ("Pruned, 8-bit", "minilm_pruned80_dyn8 resnet18_pruned80_int8"),
    "vision-float": (
        "Vision, float",
        """face_detection_short_range face_landmark hand_landmark_full hand_landmark_lite
        hand_recrop palm_detection_lite pose_landmark_full selfie_segmentation pretrainedResnet
        vww_96_float mobilenet_v1_0.25_224_1_default_1 age_lite_q resnet18_f32""",
    ),
    "vision-8bit": (
        "Vision, 8-bit",
        """coco_ssd_mobilenet_v1_1.0_quant_2018_06_29 deeplabv3_mnv2_dm05_pascal_quant
        mobilenet_v1_0.25_128_quant mobilenet_v2_quantized_1x3x224x224 resnet_large_int8
        ssd_slim_int8 resnet18_int8 resnet18_dyn8 keras_mobilenet_v3_dyn8""",
    ),
    "audio": (
        "Audio and signals",
        "hifigan_dr basic_pitch_nmp yamnet_wavin_quantized torchaudio_conformer myohmi_training",
    ),
    "transformers-float": (
        "Transformers, float",
        "minilm_f32 dinov2_small_f32 whisper_tiny_encoder_f32",
    ),
    "transformers-8bit": (
        "Transformers, 8- and 4-bit",
        "minilm_dyn8 dinov2_small_dyn8 whisper_tiny_encoder_dyn8 minilm_dyn4 minilm_dyn4_block32",
    ),
    "streaming": (
        "Streaming and recurrent",
        """mww_alexa keyword_scrambled lyra_soundstream_encoder dtln_1 dtln_quant_1
        dtln_noise_suppression trained_lstm keras_lstm_mnist_ptq keras_lstm""",
    ),
    "small": (
        "Small, under 0.1 ms",
        """ad01_fp32 ad01_int8 kws_ref_model kws_ref_model_float32 micro_speech_quantized
        multi_signatures nl_classifier_regex lyra_quantizer""",
    ),
    "features": ("Sparse features, batch 1 and 50, sizes open", " ".join(FEATURE_MODELS)),
    "language": ("Language model", "smollm2_135m_dyn8:prefill_128 smollm2_135m_dyn8:decode"),
}
_FEATURE_BATCHES = (1, 50)
# It stores an input of one frame, and random values in [0, 1) saturate it.
_VOCODER = "hifigan_dr"


@dataclass(frozen=True)
class Case:
    """One entry point of a model. `path` is None if no folder has the file."""

    family: str
    name: str
    path: Path | None
    signature: str | None = None

    @property
    def is_open(self) -> bool:
        """Whether it is built with open dimensions, and not for its inputs' shapes."""
        return self.name in FEATURE_MODELS

    def inputs(self, signature: SignatureDef) -> dict[str, list[np.ndarray]]:
        """By the label of each row: from NAME.KEY.npz or NAME.npz, or else random."""
        assert self.path
        specs = samples.input_specs(signature)
        if self.is_open:
            return {
                f"{self.name}, batch {batch}": match_inputs(sparse_features(batch), specs)
                for batch in _FEATURE_BATCHES
            }
        for suffix in (f".{self.signature}.npz", ".npz"):
            if (file := self.path.with_suffix(suffix)).is_file():
                return {self.name: match_inputs(file, specs)}
        if self.name == _VOCODER:
            log_mel = np.random.default_rng(0).normal(-5, 2, (1, 80, 100))
            return {self.name: [log_mel.astype("float32")]}
        return {self.name: list(next(samples.random_samples(specs, signature, seed=0)))}


def cases_of(family: str, folders: Sequence[Path]) -> Iterator[Case]:
    """`family` is a key of FAMILIES, whose files are looked for in `folders`, or else a folder."""
    if family not in FAMILIES:
        yield from (Case(family, path.stem, path) for path in sorted(Path(family).glob("*.tflite")))
        return
    title, names = FAMILIES[family]
    for name in names.split():
        stem, _, signature = name.partition(":")
        found = (path for folder in folders if (path := folder / f"{stem}.tflite").is_file())
        yield Case(title, name, next(found, None), signature or None)
