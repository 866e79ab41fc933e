"""Finds the data elements of a DICOM file (PS3.5 section 7) and converts only those that are asked for.

A study has thousands of files, of which a few values each are needed, and a file that is cut off must be
refused, never half read. pydicom's reader is several times slower at that and forgives truncation, so only
its dictionary and character sets are used here.
"""

import mmap
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from math import isfinite
from pathlib import Path

from pydicom import charset, uid
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32, PN_DELIMS

from gtvnode.errors import RefusedInput

MAX_NESTING = 32
MAX_ELEMENTS = 10_000  # in one data set or item
MAX_ITEMS = 200_000  # in one sequence
MAX_INFLATED_BYTES = 512 * 2**20
MAX_INFLATED_SLICE_BYTES = 32 * 2**20

PREAMBLE_BYTES = 132
PIXEL_DATA = 0x7FE00010
ITEM = 0xFFFEE000
BINARY_FORMATS = {"US": "H", "SS": "h", "UL": "I", "SL": "i", "FL": "f", "FD": "d"}
_ITEM_END, _SEQUENCE_END = 0xFFFEE00D, 0xFFFEE0DD
_UNDEFINED_LENGTH = 0xFFFFFFFF
_LONG_VRS = frozenset(vr.encode() for vr in EXPLICIT_VR_LENGTH_32)
_IMPLICIT = b"UN"  # the items of a sequence of unknown VR are implicit too (PS3.5 6.2.2)
_SLICE_CLASSES = (uid.PositronEmissionTomographyImageStorage, uid.CTImageStorage)
_unpack_implicit = struct.Struct("<HHI").unpack_from
_unpack_explicit = struct.Struct("<HH2sH").unpack_from
_unpack_length = struct.Struct("<I").unpack_from

Buffer = bytes | mmap.mmap
Spans = dict[int, tuple[int, int, bytes]]  # tag: start and end of the value, and its VR


class Malformed(ValueError):
    """The message never quotes a value, which might identify the patient."""


class NotDicom(RefusedInput):
    pass


@cache
def tag_and_vr(keyword: str) -> tuple[int, str]:
    tag = tag_for_keyword(keyword)
    if tag is None:
        raise KeyError(keyword)
    return tag, dictionary_VR(tag)[-2:]  # of "OB or OW" and "US or SS", the last


@dataclass(frozen=True, slots=True)
class Elements:
    """A data set or a sequence item. An absent element reads as an empty one."""

    buffer: Buffer
    spans: Spans

    def __contains__(self, keyword: str) -> bool:
        return tag_and_vr(keyword)[0] in self.spans

    def raw(self, keyword: str) -> bytes:
        return self._value(tag_and_vr(keyword)[0])

    def text(self, keyword: str) -> str:
        """For the VRs that are always ASCII: codes, UIDs, dates and numbers."""
        return _ascii(self.raw(keyword))

    def texts(self, keyword: str) -> tuple[str, ...]:
        return tuple(value.strip() for value in self.text(keyword).upper().split("\\"))

    def words(self, keyword: str, character_set: str) -> str:
        """For names and descriptions."""
        value = self.raw(keyword)
        if value.isascii() and charset.ESC not in value:
            return _ascii(value)
        try:
            encodings = charset.convert_encodings(character_set.split("\\"))
            return charset.decode_bytes(value, encodings, PN_DELIMS).strip(" \0")
        except (LookupError, ValueError):
            raise Malformed("SpecificCharacterSet is unknown") from None

    def numbers(self, keyword: str) -> tuple[float, ...]:
        tag, vr = tag_and_vr(keyword)
        value = self._value(tag)
        try:
            if code := BINARY_FORMATS.get(vr):
                numbers = struct.unpack(f"<{len(value) // struct.calcsize(code)}{code}", value)
            else:
                value = value.strip(b" \0")
                numbers = tuple(map(float, value.split(b"\\"))) if value else ()
            if isfinite(sum(numbers)):
                return numbers
        except (ValueError, struct.error):
            pass
        raise Malformed(f"{keyword} is not a number")

    def number(self, keyword: str) -> float | None:
        return next(iter(self.numbers(keyword)), None)

    def integer(self, keyword: str) -> int:
        return int(self.number(keyword) or 0)

    def private(self, group: int, creator: str, element: int) -> str:
        """De-identifiers drop private creators; the value is then in the first block, its usual place."""
        for block in range(0x10, 0x20):
            owner = _ascii(self._value(group << 16 | block))
            if not owner or owner.upper() == creator:
                return _ascii(self._value(group << 16 | block << 8 | element))
        return ""

    def items(self, keyword: str) -> list["Elements"]:
        return self._items(tag_and_vr(keyword)[0])

    def item(self, keyword: str) -> "Elements":
        return next(iter(self.items(keyword)), Elements(self.buffer, {}))

    def frames(self) -> list["Elements"]:
        """Each frame with its functional groups laid over the top level, so that it reads like a slice."""
        per_frame = self.items("PerFrameFunctionalGroupsSequence")
        if not per_frame:
            return [self]
        shared = self.spans | self.item("SharedFunctionalGroupsSequence")._flattened()
        return [Elements(self.buffer, shared | groups._flattened()) for groups in per_frame]

    def _flattened(self) -> Spans:
        spans: Spans = {}
        for tag in self.spans:
            if not tag & 0x10000 and tag & 0xFFFF:  # neither private nor a group length
                for macro in self._items(tag)[:1]:
                    spans |= macro.spans
        return spans

    def _value(self, tag: int) -> bytes:
        span = self.spans.get(tag)
        return self.buffer[span[0] : span[1]] if span else b""

    def _items(self, tag: int) -> list["Elements"]:
        start, end, vr = self.spans.get(tag, (0, 0, _IMPLICIT))
        items, _ = _walk_sequence(self.buffer, start, end, vr != _IMPLICIT, depth=1, delimited=False)
        return [Elements(self.buffer, spans) for spans in items]


@dataclass(frozen=True)
class DicomFile:
    """A file whose meta information has been read."""

    buffer: Buffer
    start: int
    transfer_syntax_uid: str
    sop_class_uid: str  # empty where the file has no meta information

    def elements(self) -> Elements:
        buffer, start = self.buffer, self.start
        if self.transfer_syntax_uid == uid.ExplicitVRBigEndian:
            raise Malformed("its transfer syntax is the retired big endian one")
        if self.transfer_syntax_uid == uid.DeflatedExplicitVRLittleEndian:
            limit = MAX_INFLATED_SLICE_BYTES if self.sop_class_uid in _SLICE_CLASSES else MAX_INFLATED_BYTES
            buffer, start = _inflate(buffer[start:], limit), 0
        explicit = self.transfer_syntax_uid != uid.ImplicitVRLittleEndian
        return Elements(buffer, _walk(buffer, start, len(buffer), explicit, depth=0, delimited=False)[0])


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise RefusedInput(f"{path.name} cannot be read: {error}") from None
    except (struct.error, zlib.error):
        raise RefusedInput(f"{path.name} cannot be read: the file is truncated or damaged") from None


def open_dicom(path: Path, data: bytes | None = None) -> DicomFile:
    """Call this, and read the elements, inside `refusing_damage`."""
    buffer = _map(path) if data is None else data
    if buffer[PREAMBLE_BYTES - 4 : PREAMBLE_BYTES] != b"DICM":
        # Some planning systems export the bare data set, which opens with an early element of group 0008.
        if buffer[:2] != b"\x08\0" or buffer[2:4] > b"\x16\0" or buffer[3:4] != b"\0":
            raise NotDicom(f"{path.name} is not a DICOM file")
        syntax = uid.ExplicitVRLittleEndian if buffer[4:6].isupper() else uid.ImplicitVRLittleEndian
        return DicomFile(buffer, 0, str(syntax), "")
    spans: Spans = {}
    at = PREAMBLE_BYTES
    while buffer[at : at + 2] == b"\2\0" and len(spans) < MAX_ELEMENTS:
        _, element, vr, length = _unpack_explicit(buffer, at)
        at += 8
        if vr in _LONG_VRS:
            (length,) = _unpack_length(buffer, at)
            at += 4
        if spans.setdefault(0x20000 | element, (at, at + length, vr))[0] != at:
            raise Malformed("its meta information is damaged")
        at += length
    if at >= len(buffer):
        raise Malformed("the file is truncated")
    meta = Elements(buffer, spans)
    return DicomFile(buffer, at, meta.text("TransferSyntaxUID"), meta.text("MediaStorageSOPClassUID"))


def _map(path: Path) -> Buffer:
    """Only the pages that are looked at get read, so a header costs the same whatever follows it."""
    with path.open("rb", buffering=0) as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.read(1) else b""


def _inflate(deflated: bytes, limit: int) -> bytes:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    inflated = inflater.decompress(deflated, limit)
    if not inflater.eof:
        too_large = len(inflated) == limit
        raise Malformed(f"it inflates to over {limit >> 20} MiB" if too_large else "the file is truncated")
    return inflated


def _ascii(value: bytes) -> str:
    return value.strip(b" \0").decode("ascii", "replace")


def _walk(
    buffer: Buffer, at: int, end: int, explicit: bool, depth: int, delimited: bool
) -> tuple[Spans, int]:
    spans: Spans = {}
    vr = _IMPLICIT
    for _ in range(MAX_ELEMENTS):
        if at >= end:
            if at > end or delimited:
                raise Malformed("the file is truncated")
            return spans, at
        if explicit:
            group, element, vr, length = _unpack_explicit(buffer, at)
            if vr in _LONG_VRS:
                (length,) = _unpack_length(buffer, at + 8)
                at += 4
        else:
            group, element, length = _unpack_implicit(buffer, at)
        at += 8
        tag = group << 16 | element
        if tag == _ITEM_END:
            return spans, at
        start = at
        if length != _UNDEFINED_LENGTH:
            at += length
            spans[tag] = (start, at, vr)
        else:
            if tag == PIXEL_DATA:
                at = _skip_fragments(buffer, at)
            else:
                _, at = _walk_sequence(buffer, at, end, vr != _IMPLICIT, depth + 1, delimited=True)
            spans[tag] = (start, at - 8, vr)
        if tag == PIXEL_DATA and not depth:
            end = min(end, at)  # only padding follows
    raise Malformed(f"it has over {MAX_ELEMENTS} elements in one data set")


def _walk_sequence(
    buffer: Buffer, at: int, end: int, explicit: bool, depth: int, delimited: bool
) -> tuple[list[Spans], int]:
    if depth > MAX_NESTING:
        raise Malformed(f"its sequences nest over {MAX_NESTING} deep")
    items: list[Spans] = []
    while delimited or at < end:
        group, element, length = _unpack_implicit(buffer, at)
        at += 8
        tag = group << 16 | element
        if tag == _SEQUENCE_END:
            break
        if tag != ITEM:
            raise Malformed("a sequence is damaged")
        if len(items) == MAX_ITEMS:
            raise Malformed(f"a sequence has over {MAX_ITEMS} items")
        open_ended = length == _UNDEFINED_LENGTH
        spans, at = _walk(buffer, at, end if open_ended else at + length, explicit, depth, open_ended)
        items.append(spans)
    return items, at


def _skip_fragments(buffer: Buffer, at: int) -> int:
    for _ in range(MAX_ITEMS):
        group, element, length = _unpack_implicit(buffer, at)
        if group << 16 | element != ITEM:
            return at + 8
        at += 8 + length
    raise Malformed(f"its pixel data has over {MAX_ITEMS} fragments")
