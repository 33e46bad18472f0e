"""Takes the MediaPipe models out of Google's wheel, into models/downloads/.

Run it as `python -m models.fetch`. The models are Apache-2.0, and none of the wheel's code runs.
"""

from __future__ import annotations

import hashlib
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

DOWNLOADS = Path(__file__).with_name("downloads")
# Any platform's wheel holds the same models; naming one makes the download the same everywhere.
_PIP_ARGUMENTS = [
    "mediapipe==0.10.14",
    "--no-deps",
    "--only-binary=:all:",
    "--platform=manylinux2014_x86_64",
    "--python-version=3.11",
]
SHA256 = {
    "face_detection/face_detection_full_range_sparse": (
        "2c3728e6da56f21e21a320433396fb06d40d9088f2247c05e5635a688d45dfe1"
    ),
    "face_detection/face_detection_short_range": (
        "bbff11cebd1eb27a1e004cae0b0e63ec8c551cbf34a4451148b4908b8db3eca8"
    ),
    "face_landmark/face_landmark": (
        "1055cb9d4a9ca8b8c688902a3a5194311138ba256bcc94e336d8373a5f30c814"
    ),
    "face_landmark/face_landmark_with_attention": (
        "e06a804e0144f9929eda782122916b35d60c697c3c9344013ca2bbe76a6ce2b4"
    ),
    "hand_landmark/hand_landmark_full": (
        "11c272b891e1a99ab034208e23937a8008388cf11ed2a9d776ed3d01d0ba00e3"
    ),
    "hand_landmark/hand_landmark_lite": (
        "048edd3645c9bf7397d19a9f6e3a42957d6e414c9bea6598030a2e9b624156e6"
    ),
    "holistic_landmark/hand_recrop": (
        "67d996ce96f9d36fe17d2693022c6da93168026ab2f028f9e2365398d8ac7d5d"
    ),
    "palm_detection/palm_detection_lite": (
        "e9a4aaddf90dda56a87235303cf00e4c2d3fb28725f68fd88772997dac905c18"
    ),
    "pose_detection/pose_detection": (
        "9ba9dd3d42efaaba86b4ff0122b06f29c4122e756b329d89dca1e297fd8f866c"
    ),
    "pose_landmark/pose_landmark_full": (
        "e9a5c5cb17f736fafd4c2ec1da3b3d331d6edbe8a0d32395855aeb2cdfd64b9f"
    ),
    "selfie_segmentation/selfie_segmentation": (
        "9ee168ec7c8f2a16c56fe8e1cfbc514974cbbb7e434051b455635f1bd1462f5c"
    ),
}


def _path(member: str) -> Path:
    return DOWNLOADS / f"{Path(member).name}.tflite"


def _is_intact(member: str, content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == SHA256[member]


def fetch() -> list[Path]:
    """The paths of all the models. The wheel is downloaded only if one is absent or damaged."""
    missing = [
        m for m in SHA256 if not (_path(m).is_file() and _is_intact(m, _path(m).read_bytes()))
    ]
    if missing:
        with tempfile.TemporaryDirectory() as folder:
            pip = [sys.executable, "-m", "pip", "download", "--dest", folder, *_PIP_ARGUMENTS]
            subprocess.run(pip, check=True)
            extract(next(Path(folder).glob("*.whl")), missing)
    return [_path(member) for member in SHA256]


def extract(wheel: Path, members: list[str]) -> None:
    DOWNLOADS.mkdir(exist_ok=True)
    with zipfile.ZipFile(wheel) as archive:
        for member in members:
            content = archive.read(f"mediapipe/modules/{member}.tflite")
            if not _is_intact(member, content):
                raise ValueError(f"{member}.tflite in {wheel.name} does not have the expected hash")
            _path(member).write_bytes(content)


if __name__ == "__main__":
    print(*fetch(), sep="\n")
