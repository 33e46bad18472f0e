import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays, integer_dtypes, unsigned_integer_dtypes

from relay_sparse.runtime.array_files import match_inputs, read_arrays, write_arrays
from relay_sparse.runtime.arrays import convert_safely
from relay_sparse.runtime.manifest import TensorSpec

SPECS = [TensorSpec("serving/x:0", "x", (2, 2), "float32"), TensorSpec("ids", None, (2,), "int32")]
X, IDS = np.array([[0.5, 1], [2, np.inf]]), np.array([3, -4])


@pytest.mark.parametrize(
    "save",
    [
        lambda path: np.savez(path, X, IDS),
        lambda path: np.savez(path, ids=IDS, **{"serving/x:0": X}),
        lambda path: np.savez(path, X, ids=IDS),
        lambda path: np.savez_compressed(path, x=np.asfortranarray(X), ids=IDS.astype(">i2")),
        lambda path: np.savez(path, in0=X, in1=IDS, out0=X, label=7),
    ],
)
def test_files_as_numpy_saves_them(tmp_path, save):
    save(tmp_path / "in.npz")
    x, ids = match_inputs(tmp_path / "in.npz", SPECS)
    assert (x.dtype, x.tolist()) == ("float32", X.tolist())
    assert (ids.dtype, ids.tolist()) == ("int32", IDS.tolist())


@pytest.mark.parametrize(
    ("given_arrays", "message"),
    [
        ({"x": X, "idz": IDS}, r"inputs \['ids'\]; the keys are \['x', 'idz'\]"),
        ({"x": X, "arr_0": IDS}, "given both as 'x' and as 'arr_0'"),
        ({"arr_0": X, "arr_1": IDS, "arr_2": X}, "there is an array 'arr_2'"),
        ([X, IDS + 2**31], "does not fit: 2147483651"),
        ([X * 1e39, IDS], "does not fit: 5e"),
        ([X, IDS * 1.0], "must be int32, got float64; quantise or round"),
        ([np.ones((2, 2), "uint8"), IDS], "must be float32, got uint8"),
        ([np.full((2, 2), 2**24 + 1), IDS], "does not fit: 16777217"),
        ([X.astype(str), IDS], "must be float32, got str"),
        (X, "'ids' is missing"),
    ],
)
def test_anything_ambiguous_is_named(given_arrays, message):
    with pytest.raises(ValueError, match=message):
        match_inputs(given_arrays, SPECS)


def test_unreadable_files(tmp_path):
    np.save(tmp_path / "dict.npy", {"x": X})
    with pytest.raises(ValueError, match="holds Python objects"):
        read_arrays(tmp_path / "dict.npy")
    np.savez(tmp_path / "whole.npz", X)
    for content in (b"", b"1,2\n3,4\n", (tmp_path / "whole.npz").read_bytes()[:-30]):
        (tmp_path / "bad.npz").write_bytes(content)
        with pytest.raises(ValueError, match=r"bad\.npz is damaged"):
            read_arrays(tmp_path / "bad.npz")


integers = integer_dtypes(endianness="=") | unsigned_integer_dtypes(endianness="=")


@settings(derandomize=True, database=None, deadline=None)
@given(arrays(integers.filter(lambda dtype: dtype.itemsize > 1), st.integers(0, 3)), integers)
def test_integers_convert_exactly_when_they_fit(array, dtype):
    limits = np.iinfo(dtype)
    if all(limits.min <= value <= limits.max for value in array.tolist()):
        converted = convert_safely(array, dtype.name, "x")
        assert (converted.dtype, converted.tolist()) == (dtype, array.tolist())
    else:
        with pytest.raises(ValueError, match="does not fit"):
            convert_safely(array, dtype.name, "x")


def test_any_tensor_name_survives_saving(tmp_path):
    names = ["file", "allow_pickle", "a/b;c:0", "é\n", "x.npy"]
    write_arrays(tmp_path / "out", {name: np.array(i) for i, name in enumerate(names)})
    assert {name: int(v) for name, v in np.load(tmp_path / "out").items()} == {
        name: i for i, name in enumerate(names)
    }
