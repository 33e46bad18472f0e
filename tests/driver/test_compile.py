import contextlib
import os
import resource
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tflite
from numpy.testing import assert_allclose

import relay_sparse as relay
from models.builder import ModelBuilder
from relay_sparse.driver import cache, csr_products
from relay_sparse.driver.compile import BuildOptions, _cache_entry, export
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
        return _cache_entry(model, BuildOptions(**options))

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
    for count in ("11", "12"):
        monkeypatch.setenv("TVM_NUM_THREADS", count)
        keys.append(key())
    monkeypatch.setattr(cache, "_source_digest", lambda: "edited")
    assert len({*keys, key()}) == len(keys) + 1


def test_a_users_converter_is_never_answered_from_the_cache(monkeypatch):
    compile_and_run()
    assert compile_and_run(op_converter=samples.WrongAbs) == ([-4, 6], True)
    monkeypatch.setitem(table.CONVERTERS, "ABS", samples.WrongAbs.converters["ABS"])
    assert compile_and_run() == ([-4, 6], True)


def test_a_damaged_entry_is_built_again(folder, tmp_path):
    export(MODEL, tmp_path / "model.so", BuildOptions())
    [entry] = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:1000])
    export(MODEL, tmp_path / "model.so", BuildOptions())
    assert relay.compile(tmp_path / "model.so")(X)[0].tolist() == [2, 3]
    entry.write_bytes(b"")
    assert compile_and_run() == ([2, 3], True)
    assert compile_and_run() == ([2, 3], False)


def test_an_entry_with_one_wrong_weight_is_built_again(folder, tmp_path):
    weights = np.float32([1234.5, -6789.25])
    b = ModelBuilder()
    model = b.build(b.op("ADD", b.input([2]), b.constant(weights), fused_activation_function=0))

    def damage():
        [entry] = folder.iterdir()
        content = entry.read_bytes()
        assert weights.tobytes() in content
        entry.unlink()
        entry.write_bytes(content.replace(weights.tobytes(), bytes(8)))

    relay.compile(model)
    damage()
    assert_allclose(relay.compile(model)(X)[0], X + weights)
    damage()
    export(model, tmp_path / "model.so", BuildOptions())
    assert_allclose(relay.compile(tmp_path / "model.so")(X)[0], X + weights)


def test_sparse_products_use_the_same_cache(folder):
    def product():
        csr_products.on_cpu.cache_clear()
        return (relay.sparse.array(np.float32([[0, 2], [1, 0]])) @ X).tolist()

    assert product() == [6, -2]
    [entry] = folder.iterdir()
    whole, first = entry.read_bytes(), entry.stat().st_ino
    assert (product(), entry.stat().st_ino) == ([6, -2], first)
    entry.unlink()
    entry.write_bytes(whole[:4096] + bytes(4096) + whole[8192:])
    assert product() == [6, -2]
    assert entry.read_bytes()[4096:8192] != bytes(4096)


@pytest.mark.parametrize("exports", [False, True])
def test_a_model_replaced_during_its_build_poisons_no_entry(tmp_path, exports):
    path = tmp_path / "model.tflite"
    path.write_bytes(MODEL)

    def replace_it(stage):
        path.write_bytes(samples.scatter())

    if exports:
        export(path, tmp_path / "model.so", BuildOptions(), on_stage=replace_it)
    else:
        relay.compile(path, on_stage=replace_it)
    assert compile_and_run() == ([2, 3], False)


@contextlib.contextmanager
def file_size_limit(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_generous_limit_on_file_sizes_changes_nothing():
    with file_size_limit(1 << 30):
        assert [compile_and_run() for _ in range(2)] == [([2, 3], True), ([2, 3], False)]


# The first stops LLVM, and the second only the linker.
@pytest.mark.parametrize("room", [2000, 16000])
def test_a_full_disk_is_a_warning_for_the_cache_and_an_error_for_an_export(room, folder, tmp_path):
    with file_size_limit(room):
        with pytest.warns(UserWarning, match="not cached"):
            assert compile_and_run() == ([2, 3], True)
        with pytest.raises(OSError):
            export(MODEL, tmp_path / "model.so", BuildOptions(), cache=False)
    assert list(tmp_path.rglob("*")) == [folder]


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
