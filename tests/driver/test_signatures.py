import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import relay_sparse as relay
from relay_sparse.driver.compile import BuildOptions, export
from relay_sparse.runtime.library import Library
from relay_sparse.runtime.model import CompiledModel
from relay_sparse.tools.bench import resident_bytes
from tests import streaming_samples as samples
from tests.streaming_samples import TABLE

CARRY = {"updated": "cache"}


@pytest.mark.parametrize("runs_on", ["memory", "file", "vm"])
def test_signatures_share_their_variables_and_one_copy_of_the_weights(tmp_path, runs_on):
    if runs_on == "file":
        export(samples.accumulator(), tmp_path / "model.so", BuildOptions())
        assert (tmp_path / "model.so").read_bytes().count(TABLE.tobytes()) == 1
        learner = relay.compile(tmp_path / "model.so", signature="learn")
        assert learner(index=7) == {}
        assert_array_equal(learner.signatures["look"](0)["y"], TABLE[7] + TABLE[0])
        model = relay.compile(tmp_path / "model.so")
    else:
        model = relay.compile(samples.accumulator(), cache=False)
    if runs_on == "vm":
        model = CompiledModel(Library(model.library.runtime_module, model.library.manifest))
    assert list(model.signatures) == ["look", "learn"]
    assert [model.signatures["learn"](index=index) for index in (1, 2)] == [{}, {}]
    with pytest.raises(IndexError):
        model.signatures["learn"](4096)
    for look in (model, model.signatures["look"]):
        assert_allclose(look(index=3)["y"], TABLE[1:4].sum(0), 1e-6)
    model.signatures["learn"].reset_state()
    assert_array_equal(model(3)["y"], TABLE[3])


def test_a_signature_that_cannot_be_built_spoils_no_other():
    model = relay.compile(samples.accumulator(broken=True), cache=False)
    assert_array_equal(model(0)["y"], TABLE[0])
    with pytest.raises(relay.UnsupportedOperatorError, match=r"(?s)'broken'.*Mystery"):
        model.signatures["broken"]
    with pytest.raises(KeyError, match=r"no signature 'other'; it has \['look', 'learn'\]"):
        model.signatures["other"]


@pytest.mark.parametrize("checks_last", [False, True])
def test_a_carried_tensor_is_neither_passed_nor_returned(checks_last):
    model = relay.compile(samples.cache(checks_last=checks_last), carry=CARRY, cache=False)
    assert [spec.alias for spec in model.inputs + model.outputs] == ["row", "at", "total"]
    expected, random = np.zeros((6, 4), "float32"), np.random.default_rng(0)
    for at in (3, 0, 3, 1):
        expected[at] = row = random.integers(9, size=(1, 4)).astype("float32")
        total = model(row, [at, 0])["total"]
        assert_array_equal(total, expected.sum(0)[[at, 0] if checks_last else ...])
    if checks_last:
        with pytest.raises(IndexError):
            model(row, [5, 0])
    assert_array_equal(model.signatures["read"]()["negated"], -expected)
    model.reset_state()
    assert not model.signatures["read"]()["negated"].any()


def test_a_carried_cache_is_updated_with_no_second_copy():
    size = 64 << 20
    model = relay.compile(samples.cache(rows=size // 16), carry=CARRY, cache=False, threads=1)
    before = resident_bytes()
    for count in (1, 2):
        assert model(np.ones((1, 4), "float32"), [1000 * count, 0])["total"][0] == count
    assert resident_bytes() - before < size / 4


@pytest.mark.parametrize(
    ("carry", "options", "message"),
    [
        ({"nothing": "cache"}, {}, "names the output 'nothing'; expected one of .*'updated'"),
        ({"updated": "nothing"}, {}, "names the input 'nothing'"),
        ({"updated": "row"}, {}, r"different types in 'row': float32\[1, 4\] and float32\[6, 4\]"),
        ({"updated": "cache", "total": "cache"}, {}, "one to one"),
        (CARRY, {"shape_dict": {"cache": [None, 4]}}, "needs a fixed shape for 'cache'"),
    ],
)
def test_a_wrong_carry_is_explained(carry, options, message):
    with pytest.raises(ValueError, match=message):
        relay.compile(samples.cache(), carry=carry, **options)
