"""`make models` and `make bench`, on files that the tests make."""

import hashlib
import json

import pytest

from benchmarks import families
from benchmarks.catalogue import FAMILIES, cases_of
from benchmarks.timing import Settings
from models import fetch
from models.convert.catalogue import JOBS
from tests import tflite_samples as samples


def test_every_benchmark_model_has_a_source():
    available = {source.name for source in fetch.sources()}.union(*JOBS.values())
    named = {case.name.partition(":")[0] for name in FAMILIES for case in cases_of(name, [])}
    assert named - available == set()


def test_a_source_that_fails_is_reported_and_stops_no_other(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(fetch, "REPOSITORY_FILE", tmp_path.as_uri() + "/{member}")
    monkeypatch.setattr(fetch, "DOWNLOADS", tmp_path / "downloads")
    (tmp_path / "good").write_bytes(b"model")
    (tmp_path / "altered").write_bytes(b"other")
    digest = hashlib.sha256(b"model").hexdigest()
    wanted = [
        fetch.Source(name, f"a/b@c:{name}", "", digest) for name in ("absent", "altered", "good")
    ]
    assert fetch.download(wanted) == ["absent", "altered"]
    assert "expected hash" in capsys.readouterr().err
    assert [path.name for path in fetch.DOWNLOADS.iterdir()] == ["good.tflite"]
    fetch.path_of("good").write_bytes(b"damaged")
    assert fetch.download(wanted[2:]) == []
    assert fetch.path_of("good").read_bytes() == b"model"


def test_a_folder_is_timed_as_a_family(tmp_path, capsys):
    (tmp_path / "layers.tflite").write_bytes(samples.layers())
    (tmp_path / "unsupported.tflite").write_bytes(samples.unsupported())
    settings = Settings(1, 0.01, openvino=False, json=tmp_path / "times.json")
    assert families.main([str(tmp_path)], settings)
    [family] = json.loads(settings.json.read_text())["families"].values()
    timed, refused = family["models"]
    ratio = timed["seconds"]["LiteRT"] / timed["seconds"]["ours"]
    assert family["LiteRT"]["geometric_mean"] == pytest.approx(ratio)
    assert "Mystery" in refused["problem"]
    assert "| 1 of 2 |" in capsys.readouterr().out
