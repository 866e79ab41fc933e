"""DIMSE messages on an accepted socket (PS3.8 9.3.5, PS3.7 6.3).

pynetdicom's own acceptor polls from two threads for each association, and holds a whole object in memory
before anything can judge its size. This reader blocks instead and hands an object on in pieces. pynetdicom
still negotiates the association.
"""

import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from pynetdicom.pdu import A_ABORT_RQ, A_RELEASE_RP

C_STORE, C_ECHO, N_EVENT_REPORT = 0x0001, 0x0030, 0x0100

_ASSOCIATE_RQ, _P_DATA, _RELEASE_RQ = 1, 4, 5
_IS_COMMAND, _IS_LAST = 1, 2
_RESPONSE, _NO_DATA_SET = 0x8000, 0x0101
# Elements of group 0000 (PS3.7 E.1)
_SOP_CLASS, _FIELD, _MESSAGE_ID, _RESPONDS_TO, _DATA_SET_TYPE = 0x0002, 0x0100, 0x0110, 0x0120, 0x0800
_STATUS, _ERROR_COMMENT, _SOP_INSTANCE = 0x0900, 0x0902, 0x1000

_MAX_REQUEST_BYTES = 2**20
_MAX_COMMAND_BYTES = 2**14
_PIECE_BYTES = 2**20
_PDU, _PDV, _ELEMENT, _US = (struct.Struct(form) for form in (">BxI", ">IBB", "<HHI", "<H"))


class Broken(ConnectionError):
    """The peer aborted, hung up, or does not speak DICOM."""


class Released(Exception):
    """The peer ended the association properly."""


@dataclass(frozen=True)
class Command:
    context_id: int
    field: int
    message_id: int
    sop_class_uid: bytes
    sop_instance_uid: bytes
    has_data_set: bool


def hurry(sock: socket.socket) -> None:
    """Call after each send. A peer that leaves Nagle's algorithm on waits 40 ms for a delayed ACK."""
    if hasattr(socket, "TCP_QUICKACK"):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


def padded(value: bytes, filler: bytes = b"\0") -> bytes:
    return value + filler * (len(value) % 2)


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = sock
        self._reader = sock.makefile("rb", buffering=2**16)
        self._left_in_pdu = 0
        self.peer_max_pdu = 0  # no limit

    def close(self) -> None:
        self._reader.close()

    def send(self, pdu: bytes) -> None:
        self._socket.sendall(pdu)
        hurry(self._socket)

    def abort(self) -> None:
        pdu = A_ABORT_RQ()
        pdu.source, pdu.reason_diagnostic = 0, 0
        self.send(pdu.encode())

    def confirm_release(self) -> None:
        self.send(A_RELEASE_RP().encode())

    def read_request(self) -> bytes:
        head = self._read(_PDU.size)
        kind, length = _PDU.unpack(head)
        if kind != _ASSOCIATE_RQ or length > _MAX_REQUEST_BYTES:
            raise Broken("it did not ask for a DICOM association (is TLS on at one end only?)")
        return head + self._read(length)

    def read_command(self) -> Command:
        encoded, control = b"", 0
        while not control & _IS_LAST:
            context_id, control, length = self._next_fragment()
            if not control & _IS_COMMAND or len(encoded) + length > _MAX_COMMAND_BYTES:
                raise Broken("it sent no command where one was due")
            encoded += self._read(length)
        try:
            values, at = {}, 0
            while at < len(encoded):
                _, element, length = _ELEMENT.unpack_from(encoded, at)
                at += _ELEMENT.size + length
                values[element] = encoded[at - length : at]
            field, message_id, kind = (
                _US.unpack(values[e])[0] for e in (_FIELD, _MESSAGE_ID, _DATA_SET_TYPE)
            )
        except (KeyError, struct.error):
            raise Broken("it sent a damaged command") from None
        uids = (values.get(element, b"")[:64].rstrip(b"\0 ") for element in (_SOP_CLASS, _SOP_INSTANCE))
        return Command(context_id, field, message_id, next(uids), next(uids), kind != _NO_DATA_SET)

    def read_data_set(self, command: Command) -> Iterator[bytes]:
        control = 0 if command.has_data_set else _IS_LAST
        while not control & _IS_LAST:
            context_id, control, length = self._next_fragment()
            if control & _IS_COMMAND or context_id != command.context_id:
                raise Broken("it began a message inside another")
            for at in range(0, length, _PIECE_BYTES):
                yield self._read(min(_PIECE_BYTES, length - at))

    def respond(self, command: Command, status: int, comment: str = "") -> None:
        values = {
            _SOP_CLASS: padded(command.sop_class_uid),
            _FIELD: _US.pack(command.field | _RESPONSE),
            _RESPONDS_TO: _US.pack(command.message_id),
            _DATA_SET_TYPE: _US.pack(_NO_DATA_SET),
            _STATUS: _US.pack(status),
            _ERROR_COMMENT: padded(comment.replace("\\", "/").encode("ascii", "replace")[:64], b" "),
            _SOP_INSTANCE: padded(command.sop_instance_uid),
        }
        body = b"".join(_ELEMENT.pack(0, tag, len(value)) + value for tag, value in values.items() if value)
        message = _ELEMENT.pack(0, 0, 4) + struct.pack("<I", len(body)) + body
        room = max(self.peer_max_pdu - _PDV.size, 2) if self.peer_max_pdu else len(message)
        for at in range(0, len(message), room):
            part = message[at : at + room]
            control = _IS_COMMAND | (_IS_LAST if at + room >= len(message) else 0)
            item = _PDV.pack(len(part) + 2, command.context_id, control) + part
            self.send(_PDU.pack(_P_DATA, len(item)) + item)

    def _next_fragment(self) -> tuple[int, int, int]:
        """Its presentation context, its control byte and the length of its content."""
        if not self._left_in_pdu:
            kind, self._left_in_pdu = _PDU.unpack(self._read(_PDU.size))
            if kind == _RELEASE_RQ:
                self._read(4)
                raise Released
            if kind != _P_DATA:
                raise Broken("it aborted")
        length, context_id, control = _PDV.unpack(self._read(_PDV.size))
        self._left_in_pdu -= 4 + length
        if length < 2 or self._left_in_pdu < 0:
            raise Broken("it sent a damaged PDU")
        return context_id, control, length - 2

    def _read(self, count: int) -> bytes:
        data = self._reader.read(count)
        if len(data) < count:
            raise Broken("it hung up")
        return data
