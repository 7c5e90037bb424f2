"""Declares protobuf messages by the few fields that we use.

Each is kept in a pool of its own, so that it cannot clash with the generated code of tritonclient or TensorFlow.
"""

from collections.abc import Callable, Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.message import DecodeError

Fields = Mapping[str, tuple[int, Any]]
"""Each field's number and type. A type is one of `TYPES`, nested fields, or a list that holds either for a repeat."""
_Field = descriptor_pb2.FieldDescriptorProto
FLOAT32 = "float32"
TYPES = {
    FLOAT32: _Field.TYPE_FLOAT,
    str: _Field.TYPE_STRING,
    bytes: _Field.TYPE_BYTES,
    int: _Field.TYPE_INT64,
    float: _Field.TYPE_DOUBLE,
    bool: _Field.TYPE_BOOL,
}


def map_of(value: object) -> list[Fields]:
    """On the wire, a map is a list of entries."""
    return [{"key": (1, str), "value": (2, value)}]


class Message:
    def __init__(self, **fields: tuple[int, Any]) -> None:
        file = descriptor_pb2.FileDescriptorProto(name="batchlens.proto")
        _describe(file.message_type.add(name="Message"), fields)
        pool = descriptor_pool.DescriptorPool()
        pool.Add(file)
        self._class: Callable[..., Any] = message_factory.GetMessageClass(pool.FindMessageTypeByName("Message"))

    def encode(self, **values: object) -> bytes:
        encoded: bytes = self._class(**values).SerializeToString()
        return encoded

    def decode(self, data: bytes) -> Any:
        message = self._class()
        try:
            message.ParseFromString(data)
        except DecodeError:
            raise ValueError("it is not the protobuf message that the call should return") from None
        return message

    def as_json(self, data: bytes) -> dict[str, Any]:
        """Fields that were not sent are left out, and whole numbers come as strings."""
        fields: dict[str, Any] = json_format.MessageToDict(self.decode(data), preserving_proto_field_name=True)
        return fields


def _describe(message: descriptor_pb2.DescriptorProto, fields: Fields) -> None:
    for name, (number, kind) in fields.items():
        label, [kind] = (_Field.LABEL_REPEATED, kind) if isinstance(kind, list) else (_Field.LABEL_OPTIONAL, [kind])
        if isinstance(kind, Mapping):
            _describe(message.nested_type.add(name=f"Field{number}"), kind)
            message.field.add(
                name=name, number=number, label=label, type=_Field.TYPE_MESSAGE, type_name=f"Field{number}"
            )
        else:
            message.field.add(name=name, number=number, label=label, type=TYPES[kind])
