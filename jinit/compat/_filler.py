"""The filler message of Caffe and SINGA, read by the protobuf library."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np

from jinit._core.errors import check_choice
from jinit._core.scheme import Scheme


class _Message(Protocol):
    def SerializeToString(self) -> bytes: ...


FillerConf: TypeAlias = (
    str | bytes | bytearray | memoryview | Mapping[str, Any] | _Message
)

_SCHEMA = """
name: "filler.proto"
package: "jinit"
enum_type {
  name: "VarianceNorm"
  value { name: "FAN_IN" number: 0 }
  value { name: "FAN_OUT" number: 1 }
  value { name: "AVERAGE" number: 2 }
}
message_type {
  name: "FillerConf"
  field { name: "type" number: 1 type: TYPE_STRING default_value: "constant" }
  field { name: "value" number: 2 type: TYPE_FLOAT }
  field { name: "min" number: 3 type: TYPE_FLOAT }
  field { name: "max" number: 4 type: TYPE_FLOAT default_value: "1" }
  field { name: "mean" number: 5 type: TYPE_FLOAT }
  field { name: "std" number: 6 type: TYPE_FLOAT default_value: "1" }
  field { name: "sparse" number: 7 type: TYPE_INT32 default_value: "-1" }
  field { name: "variance_norm" number: 8 type: TYPE_ENUM type_name: "VarianceNorm" }
  # Not part of the binary form: the names under which a layer's text holds a filler.
  field { name: "weight_filler" number: 1001 type_name: "FillerConf" }
  field { name: "bias_filler" number: 1002 type_name: "FillerConf" }
  field { name: "filler" number: 1003 type_name: "FillerConf" }
}
"""
_WRAPPERS = ("weight_filler", "bias_filler", "filler")
_NORMS = ("fan_in", "fan_out", "average")


@functools.cache
def _message_class() -> Any:
    try:
        from google.protobuf import (
            descriptor_pb2,
            descriptor_pool,
            message_factory,
            text_format,
        )
    except ImportError as error:
        raise ImportError(
            "Reading filler messages needs: pip install protobuf"
        ) from error
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(
        pool.FindMessageTypeByName("jinit.FillerConf")
    )


def _in_any_case(conf: Mapping[str, Any]) -> dict[str, Any]:
    fields = {}
    for key, value in conf.items():
        name = str(key).lower()
        if isinstance(value, Mapping):
            value = _in_any_case(value)
        elif name == "variance_norm" and isinstance(value, str):
            value = value.upper()
        fields[name] = value
    return fields


def _parse(conf: Any) -> Any:
    filler = _message_class()()
    from google.protobuf import json_format, message, text_format, unknown_fields

    if isinstance(conf, message.Message):
        conf = conf.SerializeToString()
    try:
        if isinstance(conf, str):
            text_format.Parse(conf.removeprefix("\ufeff"), filler)
        elif isinstance(conf, Mapping):
            json_format.ParseDict(_in_any_case(conf), filler)
        elif isinstance(conf, bytes | bytearray | memoryview):
            filler.ParseFromString(bytes(conf))
            # Protobuf skips what it doesn't know, so most garbage would pass as zeros.
            if len(unknown_fields.UnknownFieldSet(filler)):
                raise message.DecodeError("it has fields that a filler doesn't")
        else:
            raise TypeError(
                "A filler is protobuf bytes, protobuf text or a dict, "
                f"not a {type(conf).__name__}."
            )
    except (
        message.DecodeError,
        text_format.ParseError,
        json_format.ParseError,
    ) as error:
        raise ValueError(
            f"This is not a filler message: {error}. Pass its binary form as bytes, or "
            "its text as a str, such as 'type: \"gaussian\" std: 0.01'."
        ) from None
    return _unwrapped(filler)


def _unwrapped(filler: Any) -> Any:
    present = [field.name for field, _ in filler.ListFields()]
    if not any(name in _WRAPPERS for name in present):
        return filler
    if len(present) > 1:
        raise ValueError(
            f"This holds {' and '.join(present)}. Pass one filler at a time."
        )
    return _unwrapped(getattr(filler, present[0]))


def from_message(
    conf: FillerConf,
    types: Mapping[str, tuple[Callable[..., Scheme], str]],
    **extra: Any,
) -> Scheme:
    """The preset that `types` has for the message's type, with the fields it takes."""
    filler = _parse(conf)
    kind = str(filler.type).strip().lower()
    check_choice("type", kind, types)
    # The shortest decimal of each float32, so that 0.1 reads as 0.1.
    fields: dict[str, Any] = {
        name: float(str(np.float32(getattr(filler, name))))
        for name in ("value", "min", "max", "mean", "std")
    }
    fields["low"], fields["high"] = fields["min"], fields["max"]
    fields["norm"] = _NORMS[filler.variance_norm]
    fields["sparse"] = filler.sparse if filler.sparse >= 0 else None
    preset, names = types[kind]
    available = fields | extra
    return preset(**{name: available[name] for name in names.split()})
