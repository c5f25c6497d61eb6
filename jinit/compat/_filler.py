"""The filler message of Caffe and SINGA, read by the protobuf library.

A filler describes an initializer, as in `type: "gaussian" std: 0.01`. Its schema is
built at run time, so that no generated code ties jinit to one version of protobuf.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

import numpy as np

from jinit._core.axes import Layout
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
def _filler_class() -> Any:
    """The protobuf class for `_SCHEMA`."""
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


def _in_schema_case(conf: Mapping[str, Any]) -> dict[str, Any]:
    """The dict with its keys in lower case, and its `variance_norm` in upper case."""
    fields = {}
    for key, value in conf.items():
        name = str(key).lower()
        if isinstance(value, Mapping):
            value = _in_schema_case(value)
        elif name == "variance_norm" and isinstance(value, str):
            value = value.upper()
        fields[name] = value
    return fields


def _parse(conf: Any) -> Any:
    """The protobuf message for a filler in any of its forms."""
    filler = _filler_class()()
    from google.protobuf import json_format, message, text_format, unknown_fields

    if isinstance(conf, message.Message):
        conf = conf.SerializeToString()
    try:
        if isinstance(conf, str):
            text_format.Parse(conf.removeprefix("\ufeff"), filler)
        elif isinstance(conf, Mapping):
            json_format.ParseDict(_in_schema_case(conf), filler)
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
    return filler


def _unwrap(filler: Any) -> Any:
    """The filler inside `weight_filler { }` or its like, or else the filler itself."""
    present = [field.name for field, _ in filler.ListFields()]
    if not any(name in _WRAPPERS for name in present):
        return filler
    if len(present) > 1:
        raise ValueError(
            f"This holds {' and '.join(present)}. Pass one filler at a time."
        )
    return _unwrap(getattr(filler, present[0]))


def _shortest_decimal(number: float) -> float:
    """A float32 as it was typed: 0.1, where protobuf gives 0.10000000149."""
    return float(str(np.float32(number)))


def preset_for_filler(
    conf: FillerConf,
    presets: Mapping[str, Callable[..., Scheme]],
    layout: Layout | None,
) -> Scheme:
    """Calls the preset for the filler's type, with the fields that it takes."""
    filler = _unwrap(_parse(conf))
    filler_type = str(filler.type).strip().lower()
    check_choice("type", filler_type, presets)
    # Caffe's presets call the bounds min and max, and SINGA's low and high.
    arguments = {
        "value": _shortest_decimal(filler.value),
        "min": _shortest_decimal(filler.min),
        "max": _shortest_decimal(filler.max),
        "low": _shortest_decimal(filler.min),
        "high": _shortest_decimal(filler.max),
        "mean": _shortest_decimal(filler.mean),
        "std": _shortest_decimal(filler.std),
        "norm": _NORMS[filler.variance_norm],
        "sparse": filler.sparse if filler.sparse >= 0 else None,
        "layout": layout,
    }
    preset = presets[filler_type]
    parameters = inspect.signature(preset).parameters
    return preset(**{name: arguments[name] for name in parameters})
