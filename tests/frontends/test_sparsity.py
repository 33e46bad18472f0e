import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import relay_sparse as relay
from models.builder import ModelBuilder, Sparse
from relay_sparse.frontends import sparsity
from relay_sparse.frontends.reader import read_model
from tests.frontends.support import Case


@st.composite
def sparse_tensors(draw, ranks=(1, 4)):
    rank = draw(st.integers(*ranks))
    blocks = draw(st.dictionaries(st.integers(0, rank - 1), st.integers(1, 3)))
    shape = [draw(st.integers(1, 3)) * blocks.get(axis, 1) for axis in range(rank)]
    depth = rank + len(blocks)
    layout = Sparse(
        "".join(draw(st.sampled_from("ds")) for _ in range(rank)) + "d" * len(blocks),
        [*draw(st.permutations(range(rank))), *range(rank, depth)],
        dict(sorted(blocks.items())),
        draw(st.sampled_from(["int32", "uint16"])),
    )
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    values = rng.integers(1, 99, shape) * (rng.random(shape) < draw(st.sampled_from([0, 0.3, 1])))
    return values.astype(draw(st.sampled_from(["float32", "float16", "int8"]))), layout


def stored(values, layout):
    b = ModelBuilder()
    return read_model(b.build(b.op("DENSIFY", b.constant(values, layout)))).subgraphs[0].tensors[0]


@settings(max_examples=200)
@given(sparse_tensors())
def test_every_layout_decodes_to_what_was_stored(tensor):
    values, layout = tensor
    np.testing.assert_array_equal(sparsity.densify(stored(values, layout)), values, strict=True)


@settings(max_examples=100)
@given(sparse_tensors(ranks=(2, 2)))
def test_every_matrix_layout_gives_compressed_rows(tensor):
    values, layout = tensor[0].astype("float32"), tensor[1]
    parts = sparsity.compressed_rows(stored(values, layout))
    kind = scipy.sparse.csr_array if parts[0].ndim == 1 else scipy.sparse.bsr_array
    np.testing.assert_array_equal(kind(parts, values.shape).toarray(), values)


def test_layouts_match_litert():
    c = Case()
    values = c.random([4, 6]) * (c.rng.random([4, 6]) < 0.4)
    for layout in (
        Sparse("ds", index_dtype="uint8"),
        Sparse("ss", order=[1, 0]),
        Sparse("sd"),
        Sparse("dsdd", blocks={0: 2, 1: 3}, index_dtype="uint16"),
    ):
        c.check("NEG", c.op("DENSIFY", c.constant(values, layout), out=c.tensor([4, 6])))
    c.assert_matches()


@pytest.mark.parametrize(
    ("part", "field", "value", "message"),
    [
        (lambda s: s, "traversalOrder", [0, 0], "traversal order"),
        (lambda s: s, "blockMap", [1], "expected 3 levels"),
        (lambda s: s.dimMetadata[0], "denseSize", 4, "dense level has size 4"),
        (lambda s: s.dimMetadata[1].arraySegments, "values", [0, 1, 3], "3 segment bounds"),
        (lambda s: s.dimMetadata[1].arraySegments, "values", [0, 2, 1, 3], "must rise"),
        (lambda s: s.dimMetadata[1].arrayIndices, "values", [0, 1, 3], "outside its dimension"),
        (lambda s: s.dimMetadata[1].arrayIndices, "values", [0, -1, 2], "outside its dimension"),
    ],
)
def test_inconsistent_metadata_is_explained(part, field, value, message):
    b = ModelBuilder()
    weights = b.constant(np.eye(3, dtype="float32"), Sparse())
    setattr(part(weights.table.sparsity), field, value)
    with pytest.raises(relay.InvalidModelError, match=message):
        relay.frontend.from_tflite(b.build(b.op("DENSIFY", weights)))
