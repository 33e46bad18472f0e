"""The attributes of a Flex operator, which is a TensorFlow node kept inside a TFLite file."""

from __future__ import annotations

import functools
import struct
from typing import Any

from flatbuffers import flexbuffers

from relay_sparse.errors import InvalidModelError

from .model import OperatorDef, Options

PREFIX = "Flex"
# The part of TensorFlow's node_def.proto and attr_value.proto that the converters read. Each field
# has its number, its type, and whether it repeats.
_MESSAGES = {
    "List": {"s": (2, "bytes", True), "i": (3, "int64", True)},
    "Value": {
        "list": (1, "List", False),
        "s": (2, "bytes", False),
        "i": (3, "int64", False),
        "b": (5, "bool", False),
    },
    "Attribute": {"key": (1, "string", False), "value": (2, "Value", False)},
    "NodeDef": {"name": (1, "string", False), "attr": (5, "Attribute", True)},
}


@functools.cache
def _node_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file, kinds = (
        descriptor_pb2.FileDescriptorProto(name="node"),
        descriptor_pb2.FieldDescriptorProto,
    )
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, kind, repeats) in fields.items():
            label = kinds.LABEL_REPEATED if repeats else kinds.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = kinds.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = kinds.Type.Value(f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("NodeDef"))


def node_bytes(operator: OperatorDef) -> bytes:
    """The serialised NodeDef. The custom options are a list of the operator's name and that."""
    return bytes(flexbuffers.GetRoot(operator.custom_options).AsVector[1].AsStringBytes)


def attributes(operator: OperatorDef) -> Options:
    """Those that are bools, integers, bytes or lists of either; and the node's name as "name"."""
    from google.protobuf.message import DecodeError

    try:
        node = _node_class().FromString(node_bytes(operator))
    except (DecodeError, struct.error, TypeError, ValueError, IndexError) as error:
        raise InvalidModelError("its custom options do not hold a TensorFlow node") from error
    options = Options(name=node.name)
    for attribute in node.attr:
        for field, value in attribute.value.ListFields():
            options[attribute.key] = [*value.s, *value.i] if field.name == "list" else value
    return options
