"""What becomes of each request. Success is returned only once an image is safely on disk."""

import os
import ssl
import struct
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from pathlib import Path

from pynetdicom.dsutils import decode

from gtvnode.dicom_files.encoding import IMPLEMENTATION_UID
from gtvnode.dicom_files.header import Header, read_header
from gtvnode.dicom_node import logs
from gtvnode.dicom_node.assembler import Assembler
from gtvnode.dicom_node.commitment import take_report
from gtvnode.dicom_node.connection import C_ECHO, C_STORE, N_EVENT_REPORT, Command, padded
from gtvnode.dicom_node.exam import Transfer
from gtvnode.dicom_node.extensions import Extensions
from gtvnode.dicom_node.negotiation import (
    IMAGE_CLASSES,
    PLANNING_CLASSES,
    STORAGE_COMMITMENT,
    VERIFICATION,
    Agreement,
    Context,
)
from gtvnode.errors import RefusedInput
from gtvnode.storage.store import Store

# PS3.4 B.2.3 and PS3.7 C
SUCCESS = 0x0000
UNRECOGNISED_OPERATION = 0x0211
OUT_OF_RESOURCES = 0xA700
CANNOT_UNDERSTAND = 0xC000

MAX_REPORT_BYTES = 2**22


class DiskLow(OSError):
    pass


class Reception:
    def __init__(self, store: Store, assembler: Assembler, extensions: Extensions) -> None:
        self._store, self._assembler = store, assembler
        self._limits = store.settings.limits
        self._keep_planning_object = extensions.keep_planning_object

    def answer(
        self, transfer: Transfer, agreement: Agreement, command: Command, pieces: Iterator[bytes]
    ) -> tuple[int, str]:
        """A status and its comment. The caller skips whatever is left of `pieces`."""
        context = agreement.contexts[command.context_id]
        service = {VERIFICATION: C_ECHO, STORAGE_COMMITMENT: N_EVENT_REPORT}.get(
            context.sop_class_uid, C_STORE
        )
        if command.field != service:
            return UNRECOGNISED_OPERATION, ""
        try:
            if service == C_STORE:
                self._take_object(transfer, context, command, pieces)
            elif service == N_EVENT_REPORT:
                encoded = BytesIO(b"".join(_at_most(pieces, MAX_REPORT_BYTES)))
                report = decode(encoded, context.transfer_syntax_uid.is_implicit_VR, True)
                take_report(self._store, agreement.commits_for, report)
        except (ConnectionError, TimeoutError, ssl.SSLError):
            raise
        except (RefusedInput, OSError) as error:
            status, cause = (
                CANNOT_UNDERSTAND if isinstance(error, RefusedInput) else OUT_OF_RESOURCES,
                logs.describe(error),
            )
            self._record_once(transfer, "object refused", cause)
            return status, cause
        return SUCCESS, ""

    def end(self, transfer: Transfer, released: bool) -> None:
        self._assembler.end(transfer, released)

    def _take_object(
        self, transfer: Transfer, context: Context, command: Command, pieces: Iterator[bytes]
    ) -> None:
        if context.sop_class_uid in IMAGE_CLASSES:
            with self._spooled(transfer, context, command, pieces) as header:
                self._assembler.admit(header, transfer)
        elif context.sop_class_uid in PLANNING_CLASSES:
            with self._spooled(transfer, context, command, pieces) as header:
                self._assembler.excuse_lone_cts(header.patient_id)
                if self._keep_planning_object:
                    self._keep_planning_object(header, transfer.source)
                self._record_once(transfer, "received", f"{header.modality} series {header.series_uid}")
        else:
            self._record_once(transfer, "ignored", f"objects of SOP class {context.sop_class_uid}")

    @contextmanager
    def _spooled(
        self, transfer: Transfer, context: Context, command: Command, pieces: Iterator[bytes]
    ) -> Iterator[Header]:
        """Writes the bytes as they came, and removes the file unless the block moves it."""
        path = self._store.spool.incoming / uuid.uuid4().hex
        try:
            with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=2**20) as file:
                file.write(_file_meta(transfer, context, command))
                for piece in _at_most(pieces, self._limits.object_mb * 2**20):
                    if self._store.spool.free_mb() < self._limits.free_disk_mb:
                        raise DiskLow(f"less than {self._limits.free_disk_mb} MB of disk is free")
                    file.write(piece)
            yield _checked_header(path, context)
        finally:
            path.unlink(missing_ok=True)

    def _record_once(self, transfer: Transfer, action: str, detail: str) -> None:
        if detail not in transfer.recorded:
            transfer.recorded.add(detail)
            (logs.warning if "refused" in action else logs.info)(
                action, sender=transfer.sender, detail=detail
            )
            with suppress(OSError):  # a full disk must still get its status
                self._store.audit(transfer.sender, action, detail)


def _at_most(pieces: Iterator[bytes], limit_bytes: int) -> Iterator[bytes]:
    total = 0
    for piece in pieces:
        total += len(piece)
        if total > limit_bytes:
            raise RefusedInput(f"the object is over the limit of {limit_bytes >> 20} MB")
        yield piece


def _checked_header(path: Path, context: Context) -> Header:
    try:
        header = read_header(path)
    except RefusedInput as refusal:
        raise RefusedInput(str(refusal).removeprefix(f"{path.name} cannot be read: ")) from None
    if header.sop_class_uid != context.sop_class_uid:
        raise RefusedInput("its SOPClassUID is not the one that was negotiated")
    return header


def _file_meta(transfer: Transfer, context: Context, command: Command) -> bytes:
    """PS3.10 7.1. It records the sender, which decides the route even after a restart."""
    elements = (
        (0x0002, b"UI", padded(context.sop_class_uid.encode())),
        (0x0003, b"UI", padded(command.sop_instance_uid)),
        (0x0010, b"UI", padded(context.transfer_syntax_uid.encode())),
        (0x0012, b"UI", padded(IMPLEMENTATION_UID.encode())),
        (0x0017, b"AE", padded(transfer.source.encode(), b" ")),
    )
    body = struct.pack("<HH2sxxI", 2, 1, b"OB", 2) + b"\0\1"
    body += b"".join(struct.pack("<HH2sH", 2, tag, vr, len(value)) + value for tag, vr, value in elements)
    return bytes(128) + b"DICM" + struct.pack("<HH2sHI", 2, 0, b"UL", 4, len(body)) + body
