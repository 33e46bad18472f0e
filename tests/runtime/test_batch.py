import io

import numpy as np
import pytest

from relay_sparse.runtime.batch import run_files
from relay_sparse.runtime.model import CompiledModel
from tests.runtime import samples
from tests.runtime.samples import W


def test_a_bad_file_stops_no_other(tmp_path):
    sources = [tmp_path / f"{index}.npz" for index in range(10)]
    for index, path in enumerate(sources):
        np.savez(path, [index], [1.5])
    sources[2].write_text("not an array")
    jobs = list(run_files(CompiledModel(samples.scatter()), sources, tmp_path / "out"))
    assert [job.source for job in jobs] == sources
    errors = {index: type(job.error) for index, job in enumerate(jobs) if job.error}
    assert errors == {2: ValueError, 8: IndexError, 9: IndexError}
    written = {int(path.stem): np.load(path)["output_0"] for path in (tmp_path / "out").iterdir()}
    assert sorted(written) == [0, 1, 3, 4, 5, 6, 7]
    for index, dense in written.items():
        np.testing.assert_array_equal(dense, 1.5 * np.eye(8)[index])


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")
def test_no_damage_to_a_file_stops_the_others(tmp_path, save):
    save(whole := io.BytesIO(), W)
    data = whole.getvalue()
    contents = [
        data[:at] + bytes([byte]) + data[at + 1 :] for at in range(len(data)) for byte in b"\x01("
    ]
    contents += [data.replace(b"(3,), }" + b" " * 15, b"(3" + b"0" * 15 + b",), }"), data]
    sources = [tmp_path / f"{number}.npy" for number in range(len(contents))]
    for path, content in zip(sources, contents, strict=True):
        path.write_bytes(content)
    jobs = list(run_files(CompiledModel(samples.doubler(), threads=1), sources))
    assert len(jobs) == len(sources)
    assert all(isinstance(job.error, ValueError) for job in jobs if job.error)
    assert jobs[0].error and not jobs[-1].error


def test_each_file_starts_from_the_initial_state(tmp_path):
    sources = [tmp_path / f"{name}.npy" for name in "abc"]
    for path in sources:
        np.save(path, [7.0, 7.0])
    jobs = run_files(CompiledModel(samples.delay_line()), sources, tmp_path / "out")
    assert [np.load(job.destination)["y"][0] for job in jobs] == [2, 2, 2]


@pytest.mark.parametrize(
    ("names", "folder", "message"),
    [(["a.npz"], ".", "among the inputs"), (["a.npy", "a.npz"], "out", "would both write")],
)
def test_no_file_is_overwritten(tmp_path, names, folder, message):
    sources = [tmp_path / name for name in names]
    with pytest.raises(ValueError, match=message):
        list(run_files(CompiledModel(samples.scatter()), sources, tmp_path / folder))
