import numpy as np
from ai_edge_litert.tools import flatbuffer_utils

from models.builder import ModelBuilder
from relay_sparse.frontends.reader import read_model
from relay_sparse.tools.conformance import editing


def test_a_computed_tensor_may_have_an_empty_buffer():
    b = ModelBuilder()
    stored = flatbuffer_utils.read_model_from_bytearray(
        bytearray(b.build(b.op("ABS", b.op("NEG", b.input([3])))))
    )
    negated = stored.subgraphs[0].operators[0].outputs[0]
    stored.subgraphs[0].tensors[negated].buffer = len(stored.buffers)
    stored.buffers.append(type(stored.buffers[0])(data=np.zeros(0, "uint8")))
    content = bytes(flatbuffer_utils.convert_object_to_bytearray(stored))
    entry = editing.Entry(content, read_model(content).signature(None))
    x = np.array([1, -2, 3], "float32")
    [[answer]] = editing.exposed(entry, [int(negated)]).answers([[x]])
    np.testing.assert_array_equal(answer, -x)
