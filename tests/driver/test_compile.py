import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tflite
from numpy.testing import assert_allclose

import relay_sparse as relay
from relay_sparse.driver import cache
from relay_sparse.driver import compile as compiler
from relay_sparse.frontends import table
from tests import tflite_samples as samples

MODEL = samples.two_signatures()
X = np.float32([-2, 3])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAY_SPARSE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("RELAY_SPARSE_CACHE_MB", raising=False)
    return tmp_path / "cache"


def compile_and_run(model=MODEL, **options):
    """The result, and whether it took a build."""
    stages = []
    result = relay.compile(model, on_stage=stages.append, **options)(X)["y"]
    return result.tolist(), bool(stages)


def test_names_and_shapes_of_a_tflite_model():
    model = relay.compile(samples.layers(), shape_dict={"x": [None, 64]}, cache=False)
    x = np.tile(samples.X, (3, 1))
    for outputs in (model(x), model(x=x), model({samples.INPUT: x})):
        assert list(outputs) == [samples.OUTPUT]
        assert_allclose(outputs["y"], samples.expected(x), atol=1e-5)


def test_the_key_is_the_content_and_the_options(tmp_path, folder):
    path = tmp_path / "model.tflite"
    path.write_bytes(MODEL)
    assert compile_and_run() == ([2, 3], True)
    assert compile_and_run(path) == ([2, 3], False)
    assert compile_and_run(tflite.Model.GetRootAs(MODEL)) == ([2, 3], False)
    assert compile_and_run(signature="second") == ([4, 9], True)
    assert compile_and_run(cache=False) == ([2, 3], True)
    assert len(list(folder.iterdir())) == 2
    assert folder.stat().st_mode & 0o077 == 0


def test_every_option_and_the_source_change_the_key(monkeypatch):
    def key(model=MODEL, **options):
        return compiler._cache_entry(model, compiler.BuildOptions(**options))

    n = relay.Any()
    keys = [
        key(),
        key(samples.scatter()),
        key(target="llvm -mcpu=generic"),
        key(threads=1),
        key(dtype_dict={"x": "int8"}),
        key(shape_dict={"x": [3]}),
        key(shape_dict={"x": [n, n]}),
        key(shape_dict={"x": [n, relay.Any()]}),
    ]
    assert key(shape_dict={"x": [relay.Any(), relay.Any()]}) == keys[-1]
    monkeypatch.setattr(cache, "_source_digest", lambda: "edited")
    assert len({*keys, key()}) == len(keys) + 1


def test_a_users_converter_is_never_answered_from_the_cache(monkeypatch):
    compile_and_run()
    assert compile_and_run(op_converter=samples.WrongAbs) == ([-4, 6], True)
    monkeypatch.setitem(table.CONVERTERS, "ABS", samples.WrongAbs.converters["ABS"])
    assert compile_and_run() == ([-4, 6], True)


def test_a_damaged_entry_is_built_again(folder, tmp_path):
    compiler.export(MODEL, tmp_path / "model.so", compiler.BuildOptions())
    [entry] = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:1000])
    compiler.export(MODEL, tmp_path / "model.so", compiler.BuildOptions())
    assert relay.compile(tmp_path / "model.so")(X)[0].tolist() == [2, 3]
    entry.write_bytes(b"")
    assert compile_and_run() == ([2, 3], True)
    assert compile_and_run() == ([2, 3], False)


def test_concurrent_builds_leave_one_whole_entry(folder):
    with ThreadPoolExecutor(3) as pool:
        results = [pool.submit(compile_and_run) for _ in range(3)]
    assert [result.result()[0] for result in results] == [[2, 3]] * 3
    assert len(list(folder.iterdir())) == 1
    assert compile_and_run() == ([2, 3], False)


def test_trimming_drops_the_least_recently_used_and_nothing_of_the_users(folder, monkeypatch):
    folder.mkdir()
    names = [f"{digit * 64}.so" for digit in "012"] + ["mine.so"]
    for age, name in enumerate(names):
        (folder / name).write_bytes(bytes(400_000))
        os.utime(folder / name, (1000 - age, 1000 - age))
    cache.mark_used(folder / names[2])
    monkeypatch.setenv("RELAY_SPARSE_CACHE_MB", "1")
    assert compile_and_run() == ([2, 3], True)
    assert [(folder / name).exists() for name in names] == [True, False, True, True]


def test_a_cache_that_cannot_be_written_costs_only_a_warning(folder):
    folder.write_text("a file")
    with pytest.warns(UserWarning, match="not cached"):
        assert compile_and_run() == ([2, 3], True)
