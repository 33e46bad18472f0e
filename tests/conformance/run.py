"""Checks every .tflite file in a folder: `python -m tests.conformance.run DIR [PATTERN...]`.

A file with NAME.npz beside it is a case. Its arrays `in0..` and `out0..`, or `sig/KEY/in/NAME` and
`sig/KEY/out/NAME`, are the inputs and the answers: integers must be equal and floats within 1e-4.

Any other file runs on seeded inputs, twice so that state counts. It must be as near to one of
LiteRT's kernel sets as those are to each other, or within 1e-4 of the scale of a float output.
"""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np

import relay_sparse as relay
from relay_sparse.frontends.reader import read_model
from relay_sparse.runtime.array_files import random_inputs
from relay_sparse.tools.conformance import litert
from relay_sparse.tools.conformance.compare import compare

TOLERANCE = 1e-4


class LiteRTRefusesError(Exception):
    """There is no answer to compare with."""


def run_compiled(path, inputs, target, signature=None):
    shapes = {key: array.shape for key, array in inputs.items()}
    model = relay.compile(path, target, cache=False, shape_dict=shapes, signature=signature)
    return model(inputs)


def assert_equals_answer(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"got {actual.dtype}{list(actual.shape)}, expected {expected.dtype}{list(expected.shape)}"
    )
    if expected.dtype.kind in "fc":
        np.testing.assert_allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE)
    else:
        np.testing.assert_array_equal(actual, expected)


def check_case(path, target):
    with np.load(path.with_suffix(".npz")) as file:
        arrays = dict(file)

    def group(prefix):
        return {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}

    outputs = run_compiled(path, {int(key): a for key, a in group("in").items()}, target)
    assert len(outputs) == len(group("out")), "the number of outputs differs"
    for position, expected in group("out").items():
        assert_equals_answer(outputs[int(position)], expected)
    for key in sorted({name.split("/")[0] for name in group("sig/")}):
        outputs = run_compiled(path, group(f"sig/{key}/in/"), target, key)
        for name, expected in group(f"sig/{key}/out/").items():
            assert_equals_answer(outputs[name], expected)
    return ""


def litert_interpreters(content, signature, shapes, sets=litert.KERNEL_SETS, threads=1):
    interpreters, refusal = {}, None
    for kernels in sets:
        try:
            interpreters[kernels] = litert.Interpreter(content, signature, shapes, kernels, threads)
        except (RuntimeError, ValueError) as error:
            refusal = error
    if not interpreters:
        raise LiteRTRefusesError(refusal)
    return interpreters


def litert_answers(interpreters, inputs):
    answers, refusal = {}, None
    for kernels, interpreter in interpreters.items():
        try:
            answers[kernels] = interpreter(*inputs)
        except (RuntimeError, ValueError) as error:
            refusal = error
    if not answers:
        raise LiteRTRefusesError(refusal)
    return answers


def nearest_kernel_set(name, actual, answers):
    """(error, kernel set) of the nearest answer; AssertionError if even that is too far."""
    pairs = itertools.combinations(answers.values(), 2)
    spread = max((compare(name, a, b, 0).error or 0 for a, b in pairs), default=0)
    results = {key: compare(name, actual, answer, TOLERANCE) for key, answer in answers.items()}
    best = min(
        results, key=lambda key: np.inf if results[key].error is None else results[key].error
    )
    error = results[best].error
    assert results[best].matches or (error is not None and error <= spread), (
        f"{name} against {best}: {results[best].detail}; the kernel sets differ by {spread:.3g}"
    )
    return error, best


def check_model(path, target):
    content, errors = path.read_bytes(), []
    for signature in read_model(content).signatures:
        shapes = [signature.subgraph.tensors[index].shape for index in signature.subgraph.inputs]
        interpreters = litert_interpreters(content, signature, shapes)
        model = relay.compile(content, target, cache=False, signature=signature.key)
        for seed in (0, 1):
            inputs = random_inputs(model.inputs, seed)
            # Ours runs first, because it refuses a bad index that LiteRT might follow.
            outputs = model(*inputs)
            answers = litert_answers(interpreters, inputs)
            for position, (name, actual) in enumerate(outputs.items()):
                candidates = {kernels: answer[position] for kernels, answer in answers.items()}
                errors.append(nearest_kernel_set(name, actual, candidates))
    return "off by at most {:.3g} from {}".format(*max(errors))


def check_file(path, target):
    """(status, detail), where the status is pass, skip or FAIL."""
    check = check_case if path.with_suffix(".npz").is_file() else check_model
    try:
        return "pass", check(path, target)
    except LiteRTRefusesError as error:
        return "skip", f"LiteRT cannot run it: {str(error).splitlines()[0]}"
    except Exception as error:
        return "FAIL", f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"], help="globs for the file names")
    parser.add_argument("--target", default="llvm")
    options = parser.parse_args(arguments)
    paths = {path for glob in options.patterns for path in options.folder.glob(f"{glob}.tflite")}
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
