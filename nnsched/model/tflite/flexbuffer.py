"""Reads the options of a custom operator, which are a FlexBuffers map."""

from collections.abc import Mapping
from typing import Any

from nnsched.core.errors import BadDataError, require

_MAX_BYTES = 4096


def read_flexbuffer(data: memoryview, types: Mapping[str, type]) -> tuple[dict[str, Any], list[str]]:
    """The values whose keys are in `types`, and the other keys, but for a converter's own notes."""
    from flatbuffers import flexbuffers

    require(len(data) <= _MAX_BYTES, f"its options are too long: {len(data):,} bytes")
    options: dict[str, Any] = {}
    try:
        stored = flexbuffers.GetRoot(bytes(data)).AsMap if data else None
        keys = [stored.Keys[at].AsKey for at in range(min(len(stored), len(data)))] if stored else []
        for key in types.keys() & keys:
            value = stored[key]  # type: ignore[index]
            if types[key] is tuple:
                items = value.AsTypedVector if value.IsTypedVector else value.AsVector
                options[key] = tuple(items[at].AsInt for at in range(min(len(items), len(data))))
            else:
                options[key] = types[key](value.AsFloat)
    except Exception as failure:  # flexbuffers checks no bounds, and may fail in any way.
        raise BadDataError("its options are damaged") from failure
    return options, [key for key in keys if key not in types and not key.startswith("_")]
