"""Pretrained models from Hugging Face, converted by litert-torch and ai-edge-quantizer."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import litert_torch
import numpy as np
import skimage
import torch
import transformers
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import quantizer, recipe
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from .inputs import save_inputs

# Each repository, and the commit whose hash fixes its weights.
_MINILM = "sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
_RESNET = "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"
_DINOV2 = "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"
_WHISPER = "openai/whisper-tiny", "169d4a4341b33bc18d8881c4b69c2e104e1cc0af"
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac"

# By the end of a model's name.
_RECIPES = {
    "_dyn8": recipe.dynamic_wi8_afp32,
    "_dyn4": recipe.dynamic_wi4_afp32,
    "_dyn4_block32": recipe.dynamic_wi4b32_afp32,
    "_int8": recipe.static_wi8_ai8,
}
_PRUNED_SHARE = 0.8
_TOKENS, _CACHE, _SIDE = 128, 1024, 224
_TEXT = (
    "A compiler reads a program once so that the machine need not read it again. It can see which "
    "weights are zero, which shapes never change, and which results nobody asks for. A library "
    "has to be ready for anything, and pays for that on every call. Neither is better in general: "
    "what matters is how often the model runs, and how long you are willing to wait for the build. "
)

Sample = list[np.ndarray]


class _Forward(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.function(*inputs)


def _checkout(repository: str, commit: str) -> str:
    patterns = ["config.json", "*_config.json", "tokenizer.json", "model.safetensors"]
    return str(snapshot_download(repository, revision=commit, allow_patterns=patterns))


def _export(folder: Path, names: Sequence[str], module: _Forward, samples: list[Sample]) -> None:
    """The first name is the float model. The others are quantised, and calibrated on `samples`."""
    source, *quantized = (folder / f"{name}.tflite" for name in names)
    with torch.no_grad():
        example = tuple(torch.from_numpy(array) for array in samples[0])
        litert_torch.convert(module.eval(), example).export(str(source))
    named = [{f"args_{n}": array for n, array in enumerate(sample)} for sample in samples]
    for path in quantized:
        [make_recipe] = (make for end, make in _RECIPES.items() if path.stem.endswith(end))
        tool = quantizer.Quantizer(str(source), make_recipe())
        ranges = tool.calibrate({"serving_default": named}) if tool.need_calibration else None
        tool.quantize(ranges).export_model(str(path))
    for path in (source, *quantized):
        save_inputs(path, named[0])


def _prune(module: torch.nn.Module) -> None:
    """By magnitude and with no retraining, so the result is fit only for timing."""
    for weights in module.parameters():
        is_stem = weights.ndim == 4 and weights.shape[1] == 3
        if weights.ndim > 1 and not is_stem:
            limit = weights.data.abs().flatten().kthvalue(int(weights.numel() * _PRUNED_SHARE))
            weights.data *= weights.data.abs() > limit.values


def _photographs() -> list[Sample]:
    """From scikit-image's wheel, normalised as for ImageNet."""
    mean, deviation = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    images = (
        getattr(skimage.data, name)() for name in ("chelsea", "coffee", "astronaut", "rocket")
    )
    resized = (
        skimage.transform.resize(image, (_SIDE, _SIDE)).astype("float32") for image in images
    )
    return [[(image[None] - mean) / deviation] for image in resized]


def minilm(folder: Path, names: Sequence[str], prune: bool = False) -> None:
    path = _checkout(*_MINILM)
    model = transformers.AutoModel.from_pretrained(path)
    if prune:
        _prune(model.encoder)

    def embed(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        present = mask.unsqueeze(-1).float()
        total = (model(ids, attention_mask=mask).last_hidden_state * present).sum(dim=1)
        return torch.nn.functional.normalize(total / present.sum(dim=1))

    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    encoded = tokenizer([_TEXT], padding="max_length", max_length=_TOKENS)
    sample = [np.int32(encoded.input_ids), np.int32(encoded.attention_mask)]
    _export(folder, names, _Forward(model, embed), [sample])


def minilm_pruned(folder: Path, names: Sequence[str]) -> None:
    minilm(folder, names, prune=True)


def resnet18(folder: Path, names: Sequence[str], prune: bool = False) -> None:
    """timm's weights in the same network from transformers, which needs no torchvision."""
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config)
    weights = load_file(Path(_checkout(*_RESNET), "model.safetensors"))
    model.load_state_dict({_resnet_key(key): value for key, value in weights.items()})
    if prune:
        _prune(model)
    module = _Forward(model, lambda image: model(image.permute(0, 3, 1, 2)).logits)
    _export(folder, names, module, _photographs())


def _resnet_key(key: str) -> str:
    """The name in transformers for one of timm's."""
    rules = {
        r"^fc": "classifier.1",
        r"^conv1": "resnet.embedder.embedder.convolution",
        r"^bn1": "resnet.embedder.embedder.normalization",
        r"^layer(\d)": lambda match: f"resnet.encoder.stages.{int(match[1]) - 1}.layers",
        r"conv(\d)": lambda match: f"layer.{int(match[1]) - 1}.convolution",
        r"bn(\d)": lambda match: f"layer.{int(match[1]) - 1}.normalization",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
    }
    for pattern, replacement in rules.items():
        key = re.sub(pattern, replacement, key)
    return key


def resnet18_pruned(folder: Path, names: Sequence[str]) -> None:
    resnet18(folder, names, prune=True)


def dinov2(folder: Path, names: Sequence[str]) -> None:
    model = transformers.AutoModel.from_pretrained(_checkout(*_DINOV2))
    # The stored positions are for a larger image. Resized here, they are a constant of the model.
    embeddings, config = model.embeddings, model.config
    tokens = torch.empty(1, 1 + (_SIDE // config.patch_size) ** 2, config.hidden_size)
    positions = embeddings.interpolate_pos_encoding(tokens, _SIDE, _SIDE)
    embeddings.position_embeddings.data = positions.detach().contiguous()
    module = _Forward(model, lambda image: model(image.permute(0, 3, 1, 2)).pooler_output)
    _export(folder, names, module, _photographs())


def whisper(folder: Path, names: Sequence[str]) -> None:
    path = _checkout(*_WHISPER)
    encoder = transformers.WhisperModel.from_pretrained(path).encoder
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(path)
    # Ten seconds of a buzz whose pitch wavers, in bursts.
    seconds = np.arange(10 * extractor.sampling_rate) / extractor.sampling_rate
    sound = ((130 * seconds + 4 * np.sin(5 * seconds)) % 1 - 0.5) * np.sin(8 * seconds) ** 2
    spectrum = extractor(sound, sampling_rate=extractor.sampling_rate).input_features
    module = _Forward(encoder, lambda mel: encoder(mel).last_hidden_state)
    _export(folder, names, module, [[np.float32(spectrum)]])


def smollm2(folder: Path, names: Sequence[str]) -> None:
    """The inputs are a prompt for the prefill, and its cache and next token for the decode step."""
    from litert_torch.generative.export_hf.export import export

    source, work, path = _checkout(*_SMOLLM2), folder / "export", folder / f"{names[0]}.tflite"
    settings = {"bundle_litert_lm": False, "keep_temporary_files": True}
    export(source, str(work), prefill_lengths=[_TOKENS], cache_length=_CACHE, **settings)
    (work / "model_quantized.tflite").replace(path)

    tokens = np.int32(transformers.AutoTokenizer.from_pretrained(source)(_TEXT * 2).input_ids)
    causal = np.triu(np.full((_TOKENS + 1, _CACHE), -1e30, "float32"), 1)
    positions = np.arange(_TOKENS + 1, dtype="int32")

    def step(part: slice) -> dict[str, np.ndarray]:
        mask = causal[None, None, part]
        return {"tokens": tokens[None, part], "input_pos": positions[part], "mask": mask}

    key, interpreter = f"prefill_{_TOKENS}", Interpreter(model_path=str(path))
    prefill = interpreter.get_signature_runner(key)
    empty = {k: np.zeros(x["shape"], x["dtype"]) for k, x in prefill.get_input_details().items()}
    prompt = empty | step(slice(_TOKENS))
    save_inputs(path, prompt, key)
    save_inputs(path, prefill(**prompt) | step(slice(_TOKENS, _TOKENS + 1)), "decode")
