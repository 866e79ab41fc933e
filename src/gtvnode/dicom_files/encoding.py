"""Encodes attributes, given by keyword, as a DICOM file in explicit VR little endian (PS3.5, PS3.10).

The results of one study are some ten thousand small elements. Built as pydicom or highdicom objects they
would take longer than the rest of the job together. The tests read every object back with both.
"""

import struct
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from uuid import uuid4

from pydicom.uid import ExplicitVRLittleEndian
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32, MAX_VALUE_LEN

from gtvnode import __version__
from gtvnode.dicom_files.elements import BINARY_FORMATS, ITEM, tag_and_vr

IMPLEMENTATION_UID = "2.25.141846733951846013571470927386620871093"
MAX_SHORT_VALUE_BYTES = 0xFFFE

_ITEM_TAG = struct.pack("<HH", ITEM >> 16, ITEM & 0xFFFF)
_pack_long, _pack_short = struct.Struct("<I").pack, struct.Struct("<H").pack


class Typed(NamedTuple):
    """Stands in for a keyword where the dictionary has no VR, or more than one."""

    tag: int
    vr: str


# A value is text, a number, a list of either, a list of items, None for empty, or bytes to write as they are.
Attributes = Mapping[Any, Any]


class Code(NamedTuple):
    value: str
    scheme: str
    meaning: str


def new_uid() -> str:
    return f"2.25.{uuid4().int}"


@cache
def coded(code: Code) -> tuple[bytes]:
    """A code sequence of one item."""
    keyword = "CodeValue" if len(code.value) <= MAX_VALUE_LEN["SH"] else "LongCodeValue"
    return (
        encode({keyword: code.value, "CodingSchemeDesignator": code.scheme, "CodeMeaning": code.meaning}),
    )


def encode(attributes: Attributes) -> bytes:
    """The result may stand as an item, so one that is used many times need be encoded only once."""
    elements = []
    for key, value in attributes.items():
        tag, prefix, pack_length, convert, padding = _layout(key)
        data = b"" if value is None else value if isinstance(value, bytes) else convert(value)
        if len(data) % 2:
            data += padding
        elements.append((tag, prefix + pack_length(len(data)) + data))
    elements.sort()
    return b"".join([element for _, element in elements])


def write_dicom(path: Path, attributes: Attributes) -> Path:
    meta = encode(
        {
            "FileMetaInformationVersion": b"\0\1",
            "MediaStorageSOPClassUID": attributes["SOPClassUID"],
            "MediaStorageSOPInstanceUID": attributes["SOPInstanceUID"],
            "TransferSyntaxUID": ExplicitVRLittleEndian,
            "ImplementationClassUID": IMPLEMENTATION_UID,
            "ImplementationVersionName": f"GTVNODE {__version__}",
        }
    )
    meta_length = encode({"FileMetaInformationGroupLength": len(meta)})
    path.write_bytes(b"".join([bytes(128), b"DICM", meta_length, meta, encode(attributes)]))
    return path


@cache
def _layout(key: str | Typed) -> tuple[int, bytes, Callable[[int], bytes], Callable[[Any], bytes], bytes]:
    tag, vr = tag_and_vr(key) if isinstance(key, str) else key
    prefix = struct.pack("<HH2s", tag >> 16, tag & 0xFFFF, vr.encode())
    padding = b"\0" if vr in ("UI", "OB", "OW") else b" "
    if vr in EXPLICIT_VR_LENGTH_32:
        return tag, prefix + b"\0\0", _pack_long, _converter(vr), padding
    return tag, prefix, _pack_short, _converter(vr), padding


def _converter(vr: str) -> Callable[[Any], bytes]:
    if vr == "SQ":
        return _encode_items
    if vr == "AT":
        return lambda keyword: struct.pack("<HH", *divmod(tag_and_vr(keyword)[0], 0x10000))
    if code := BINARY_FORMATS.get(vr):
        return lambda value: b"".join([struct.pack("<" + code, one) for one in _each(value)])
    limit = MAX_VALUE_LEN.get(vr)

    def as_text(one: Any) -> str:
        if vr == "DS":
            return f"{one:.9g}"  # at most 16 characters
        text = str(one)
        return text[: limit - 3] + "..." if limit and len(text) > limit else text

    # ASCII is the part that the character sets have in common, and the source images choose the set.
    return lambda value: "\\".join(map(as_text, _each(value))).encode("ascii", "replace")


def _each(value: Any) -> list[Any] | tuple[Any, ...]:
    return value if isinstance(value, list | tuple) else (value,)


def _encode_items(items: list[Attributes | bytes]) -> bytes:
    encoded = [item if isinstance(item, bytes) else encode(item) for item in items]
    return b"".join([_ITEM_TAG + _pack_long(len(item)) + item for item in encoded])
