"""Checks every .tflite file in a folder: `python -m tests.conformance.run DIR [PATTERN...]`.

A file with answers in NAME.npz is a case. Its arrays `in0..` and `out0..`, or `sig/KEY/in/NAME` and
`sig/KEY/out/NAME`, are the inputs and the answers. Integers must be equal, and each float within
1e-4, absolute or relative, of its own answer (2e-3 for float16). Where it has `train_y`, the
answers are those of `infer` after five calls of `train(x=in0, y=train_y)`.

Every signature of any other file must pass `relay-sparse check`.
"""

import argparse
import sys
from fnmatch import fnmatch
from pathlib import Path

import numpy as np

import relay_sparse as relay
from relay_sparse.driver.compile import BuildOptions
from relay_sparse.frontends.reader import read_model
from relay_sparse.runtime.array_files import read_arrays
from relay_sparse.tools.conformance.checking import check_content
from relay_sparse.tools.conformance.litert import LiteRTRefusesError

TOLERANCE, FLOAT16_TOLERANCE = 1e-4, 2e-3
TRAINING_STEPS = 5


class NoAnswerError(Exception):
    """LiteRT's outputs are blank on every input that was tried."""


def builds(path, inputs, target, signature=None):
    """For the inputs' own shapes, and again with open dimensions if the file has any."""
    subgraph = read_model(path).signature(signature).subgraph
    declared = [subgraph.tensors[index].shape_signature for index in subgraph.inputs]
    choices = [{key: array.shape for key, array in inputs.items()}]
    if any(None in shape for shape in declared):
        choices.append(dict(enumerate(declared)))
    for shapes in choices:
        yield relay.compile(path, target, cache=False, shape_dict=shapes, signature=signature)


def assert_equals_answer(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"got {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}"
    )
    if expected.dtype.kind in "fc":
        allowed = FLOAT16_TOLERANCE if expected.dtype == np.float16 else TOLERANCE
        np.testing.assert_allclose(actual, expected, rtol=allowed, atol=allowed)
    else:
        np.testing.assert_array_equal(actual, expected)


def check_case(path, target):
    arrays = read_arrays(path.with_suffix(".npz"))

    def group(prefix):
        return {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}

    inputs = {int(key): array for key, array in group("in").items()}
    for model in builds(path, inputs, target):
        if "train_y" in arrays:
            for _ in range(TRAINING_STEPS):
                model.signatures["train"](x=inputs[0], y=arrays["train_y"])
            model = model.signatures["infer"]
        outputs = model(inputs)
        assert len(outputs) == len(group("out")), "the number of outputs differs"
        for position, expected in group("out").items():
            assert_equals_answer(outputs[int(position)], expected)
    for key in sorted({name.split("/")[0] for name in group("sig/")}):
        inputs = group(f"sig/{key}/in/")
        for model in builds(path, inputs, target, key):
            outputs = model(inputs)
            for name, expected in group(f"sig/{key}/out/").items():
                assert_equals_answer(outputs[name], expected)
    return ""


def check_model(path, target):
    content, given, errors = path.read_bytes(), path.with_suffix(".npz"), []
    for number, signature in enumerate(read_model(content).signatures):
        inputs = given if number == 0 and given.is_file() else None
        result = check_content(content, inputs, BuildOptions(target, signature=signature.key))
        if result.status == "error":
            raise NoAnswerError(result.error)
        assert result.status == "passed", "; ".join(result.problems())
        errors += [output.error for output in result.outputs]
    return f"off by at most {max(errors):.3g}"


def check_file(path, target):
    """(status, detail), where the status is pass, skip or FAIL."""
    arrays = path.with_suffix(".npz")
    check = check_case if arrays.is_file() and "out0" in read_arrays(arrays) else check_model
    try:
        return "pass", check(path, target)
    except (LiteRTRefusesError, NoAnswerError) as error:
        return "skip", str(error)
    except Exception as error:
        return "FAIL", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"], help="globs for the file names")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--skip", action="append", default=[], help="a glob for names to leave out")
    options = parser.parse_args(arguments)
    paths = {path for glob in options.patterns for path in options.folder.glob(f"{glob}.tflite")}
    paths = {path for path in paths if not any(fnmatch(path.stem, glob) for glob in options.skip)}
    if not paths:
        parser.error(f"no .tflite file in {options.folder} matches")
    statuses = []
    for path in sorted(paths):
        status, detail = check_file(path, options.target)
        print(f"{status}  {path.stem}  {detail}".rstrip(), flush=True)
        statuses.append(status)
    print(", ".join(f"{statuses.count(status)} {status}" for status in ("pass", "skip", "FAIL")))
    return int("FAIL" in statuses)


if __name__ == "__main__":
    sys.exit(main())
