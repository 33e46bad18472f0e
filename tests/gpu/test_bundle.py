"""The bundle's script, on a bundle for this CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu import bundle

DEMO = Path(__file__).parents[2] / "models/demo.tflite"
NAMES = ["argmax_10x1027_1", "sparse_to_dense_64x1024_1000", "csrmm_1024x1024x1024_95", "demo"]
NAMES += ["top_k", "cpu_pose_detection"]


def test_the_script_needs_only_numpy_and_finds_a_wrong_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle.fetch, "path_of", lambda _name: DEMO)
    folder, site, report = tmp_path / "bundle", tmp_path / "site", tmp_path / "report.json"
    options = ["--target=llvm", "--cpu=llvm", f"--output={folder}", "--only", *NAMES]
    assert bundle.main([str(DEMO), *options]) == 0
    assert not list(folder.rglob("libtvm_compiler*"))
    site.mkdir()
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (site / path.name).symlink_to(path)

    def run(*arguments):
        command = [sys.executable, "-S", folder / "run.py", *arguments]
        return subprocess.run(command, env={"PYTHONPATH": site}, capture_output=True, text=True)

    result = run("--json", report)
    assert result.stdout.endswith("6 pass, 0 FAIL\n"), result.stdout + result.stderr
    items = json.loads(report.read_text())["items"]
    assert list(items) == NAMES
    threads = list(map(int, items["cpu_pose_detection"]["microseconds_by_threads"]))
    assert (threads[0], threads[-1]) == (1, len(os.sched_getaffinity(0)))

    answers = dict(np.load(folder / "items/demo.npz"))
    np.savez(folder / "items/demo.npz", **answers | {"1/out0": answers["1/out0"] + 1})
    result = run("--check-only", "demo")
    assert (result.returncode, result.stdout.split()[:2]) == (1, ["FAIL", "demo"])


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SystemExit):
        bundle.main(["--target=llvm", f"--output={tmp_path}"])
    assert (tmp_path / "notes.txt").read_text() == "mine"
