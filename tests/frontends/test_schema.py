"""LiteRT's installed schema, walked: each field is honoured, refused by name, or idle."""

import inspect
import re

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as litert

import relay_sparse as relay
from models.builder import ModelBuilder, Sparse
from relay_sparse.frontends import reader, schema
from relay_sparse.frontends.model import Options
from relay_sparse.frontends.table import CONVERTERS
from tests.conformance.scenarios import SCENARIOS, make

TABLES = {name: kind for name, kind in vars(litert).items() if hasattr(kind, "GetRootAs")}
OPTION_TABLES = {
    name: (union, code)
    for union in ("BuiltinOptions", "BuiltinOptions2")
    for code, name in schema.names(getattr(litert, union)).items()
    if code
}
# Options that no converter reads, though their operator has one.
IDLE_OPTIONS = {
    # LiteRT goes by the tensors, whose types, shapes or number these repeat.
    *("in_data_type", "out_data_type", "num_splits", "values_count", "num", "depth_multiplier"),
    # Promises about the indices, on which LiteRT does not rely either.
    *("indices_are_sorted", "unique_indices", "validate_indices"),
    # The reader refuses every format but the one that there is.
    "composite_attributes_format",
}
# Fields of the other tables that the reader passes over.
IDLE_FIELDS = {
    "Model": {"description", "metadata", "metadata_buffer"},
    "Metadata": {"name", "buffer"},
    "OperatorCode": {"version"},  # Says which LiteRT is new enough.
    "Operator": {"debug_metadata_index", "mutating_variable_inputs"},
    "SubGraph": {"name", "debug_metadata_index"},
    "Tensor": {"has_rank"},  # Shapes are computed from those of the inputs.
    "QuantizationParameters": {"min", "max"},
}
# Fields that matter only to a tensor that is refused. The tests below show each refusal.
REFUSED_FIELDS = {
    "Model": {"external_buffers", "external_buffer_groups"},
    "Tensor": {"variant_tensors"},
}
REFUSED_TABLES = {
    *("ExternalBuffer", "ExternalBufferGroup", "VariantSubType"),
    *("CustomQuantization", "MultiAxisQuantization"),
}


def snake_case(name):
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


def fields_of(table):
    return {snake_case(name): name for name in vars(getattr(litert, f"{table}T")())}


def with_everything():
    """A model that has each of the tables which the reader opens."""
    b = ModelBuilder()
    x = b.input([1, 32])
    for index_dtype in ("int32", "uint16", "uint8"):
        weights = b.constant(np.eye(32, dtype="float32"), Sparse(index_dtype=index_dtype))
        x = b.op("FULLY_CONNECTED", x, weights, None, keep_num_dims=True)
    scales, blocks = b.constant(np.ones([2, 1], "float16")), b.constant(np.ones([2, 16], "int8"))
    blocks.table.type, blocks.table.shape = litert.TensorType.INT4, [2, 32]
    blocks.table.quantization = litert.QuantizationParametersT(
        detailsType=litert.QuantizationDetails.BlockwiseQuantization,
        details=litert.BlockwiseQuantizationT(scales.index, -1, 32),
    )
    y = b.op("QUANTIZE", b.op("FULLY_CONNECTED", x, blocks, None), out=b.tensor([], "int8", 0.1))
    b.signature("run", {}, {"y": y})
    b.output(y)
    return b


def refused(content, message):
    with pytest.raises(relay.UnsupportedOperatorError, match=message):
        relay.frontend.from_tflite(content)


def test_every_enum_and_table_is_known():
    for ours, theirs in (
        (schema.OPCODES, litert.BuiltinOperator),
        ({code: name.upper() for code, name in schema.TYPES.items()}, litert.TensorType),
        (schema.QUANTIZATION_DETAILS, litert.QuantizationDetails),
        (schema.OPTION_TABLES[0], litert.BuiltinOptions),
        (schema.OPTION_TABLES[1], litert.BuiltinOptions2),
        (schema.OPTION_VALUES["fused_activation_function"], litert.ActivationFunctionType),
    ):
        assert ours == schema.names(theirs)
    for table in TABLES.keys() - REFUSED_TABLES:
        builder = flatbuffers.Builder()
        getattr(litert, f"{table}Start")(builder)
        assert schema.slot_count(table) == len(builder.current_vtable), table


def with_options(table, values):
    b, (union, code) = ModelBuilder(), OPTION_TABLES[table]
    b.output(b.op("NEG", b.input([1])))
    field = union[0].lower() + union[1:]
    setattr(b.graph.operators[0], field, getattr(litert, f"{table}T")(**values))
    setattr(b.graph.operators[0], f"{field}Type", code)
    return b.build()


def test_every_option_reaches_the_converter():
    def sample(table, name):
        if hasattr(TABLES[table], f"{name[0].upper()}{name[1:]}Length"):
            return (1, 0, 1)
        default = getattr(getattr(litert, f"{table}T")(), name)
        return "text" if default is None else int(not default)

    for table in OPTION_TABLES:
        fields = fields_of(table)
        values = {name: sample(table, name) for name in fields.values()}
        (operator,) = reader.read_model(with_options(table, values)).subgraphs[0].operators
        assert operator.options == {key: values[name] for key, name in fields.items()}, table


def on_rare_paths():
    """Operators in the only forms for which some of their options count."""
    b, strides = ModelBuilder(), {"stride_h": 1, "stride_w": 1}
    image = b.input([1, 1, 1, 1], "int16", scale=0.1)
    weights = b.constant(np.ones([1, 1, 1, 1], "int8"), scale=0.1)
    return b.build(
        b.op("CONV_2D", image, weights, None, **strides),
        b.op("TRANSPOSE_CONV", [1, 1, 1, 1], weights, image, out=b.like(image), **strides),
        b.op("BATCH_MATMUL", b.op("NEG", b.input([1, 1])), weights, adj_x=False),
    )


def test_every_option_of_a_supported_operator_is_read(monkeypatch):
    read = set()

    def spy(method):
        def recording(options, name, *default):
            read.add((frozenset(options), name))
            return method(options, name, *default)

        return recording

    for method in ("__getitem__", "get"):
        monkeypatch.setattr(Options, method, spy(getattr(dict, method)), raising=False)
    for name in SCENARIOS:
        case = make(name)
        relay.frontend.from_tflite(case.build(), case.open_shapes)
    relay.frontend.from_tflite(on_rare_paths())
    convertible = {opcode.replace("_", "") + "OPTIONS" for opcode in CONVERTERS}
    unconvertible = {o.replace("_", "") + "OPTIONS" for o in schema.OPCODES.values()} - convertible
    unread = {
        f"{table}.{name}"
        for table in OPTION_TABLES
        if table.upper() not in unconvertible
        for name in fields_of(table).keys() - IDLE_OPTIONS
        if (frozenset(fields_of(table)), name) not in read
    }
    assert unread == set()


def test_every_other_field_is_read():
    source = inspect.getsource(reader)
    for table in TABLES.keys() - OPTION_TABLES.keys() - REFUSED_TABLES:
        passed_over = IDLE_FIELDS.get(table, set()) | REFUSED_FIELDS.get(table, set())
        for key, name in fields_of(table).items():
            accessor = name[0].upper() + name[1:]
            # The opcode's accessor hides the field, so the reader takes that by its offset.
            is_read = re.search(rf'\.{accessor}(AsNumpy)?\(|"({accessor}|{key})"', source)
            assert is_read or key in passed_over or key == "builtin_code", f"{table}.{key}"


def add_a_field(monkeypatch, table):
    """Makes LiteRT's writer set a field past the last one of `table`. Returns its name."""
    slot = schema.slot_count(table)

    def start(builder):
        builder.StartObject(slot + 1)
        builder.PrependInt32Slot(slot, 7, 0)

    monkeypatch.setattr(litert, f"{table}Start", start)
    return f"field {slot} of {table},"


def test_a_future_field_of_any_table_is_refused(monkeypatch):
    relay.frontend.from_tflite(with_everything().build())
    for table in TABLES.keys() - REFUSED_TABLES - {"Metadata"}:
        with monkeypatch.context() as patch:
            name = add_a_field(patch, table)
            content = (
                with_options(table, {}) if table in OPTION_TABLES else with_everything().build()
            )
        refused(content, name)


def details(kind, table):
    return {"quantization": litert.QuantizationParametersT(detailsType=kind, details=table)}


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        ("input", {"type": 99}, "tensor type 99"),
        ("input", {"type": litert.TensorType.UINT4}, "uint4"),
        ("input", {"type": litert.TensorType.FLOAT8_E5M2}, "float8_e5m2"),
        ("input", {"type": litert.TensorType.VARIANT}, "variant"),
        ("weights", {"externalBuffer": 1}, "external_buffer"),
        ("weights", details(1, litert.CustomQuantizationT()), "CustomQuantization"),
        ("weights", details(2, litert.BlockwiseQuantizationT(0, 0, 32)), "zero_points"),
        ("weights", details(3, litert.MultiAxisQuantizationT()), "MultiAxisQuantization"),
        ("weights", details(9, litert.CustomQuantizationT()), "details of type 9"),
        ("level", {"format": 2}, "sparse format 2"),
        ("level", {"arrayIndicesType": 9}, "index type 9"),
        ("opcode", {"builtinCode": 999}, "BUILTIN_999"),
        ("operator", {"builtinOptionsType": 250}, "options table of type 250"),
        ("operator", {"customOptionsFormat": 1}, "custom_options_format 1"),
        ("options", {"fusedActivationFunction": 17}, "fused_activation_function 17"),
        ("options", {"weightsFormat": 5}, "weights_format 5"),
        ("options", {"quantizedBiasType": 99}, "quantized_bias_type 99"),
    ],
)
def test_a_value_with_no_meaning_here_is_refused_by_name(part, changes, message):
    b = with_everything()
    operator, (data, weights, *_) = b.graph.operators[0], b.graph.tensors
    parts = {
        "input": data,
        "weights": weights,
        "level": weights.sparsity.dimMetadata[1],
        "opcode": b.model.operatorCodes[0],
        "operator": operator,
        "options": operator.builtinOptions,
    }
    vars(parts[part]).update(changes)
    refused(b.build(), message)


def test_an_option_that_contradicts_the_result_is_refused():
    b = ModelBuilder()
    y = b.op("ARG_MAX", b.input([3]), 0, out="int32", output_type=litert.TensorType.INT64)
    refused(b.build(y), "output_type int64")
