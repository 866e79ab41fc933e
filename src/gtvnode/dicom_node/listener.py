"""Accepts associations, each on a thread of its own, and answers their requests."""

import socket
import socketserver
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from typing import Any

from gtvnode.dicom_node import logs
from gtvnode.dicom_node.connection import Broken, Connection, Released
from gtvnode.dicom_node.exam import Transfer
from gtvnode.dicom_node.negotiation import TOO_MANY, Agreement, Rejected, negotiate
from gtvnode.dicom_node.reception import Reception
from gtvnode.dicom_node.tls import tls_context
from gtvnode.storage.store import Store

REQUEST_TIMEOUT_S = 10
IDLE_TIMEOUT_S = 300
REJECTIONS_RECORDED = 10  # for each address and minute, so that a stranger cannot fill the disk


class CannotListen(OSError):
    pass


class Listener(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, store: Store, reception: Reception) -> None:
        self._store, self._settings, self._reception = store, store.settings, reception
        listener = store.settings.listener
        self._tls = tls_context(store.settings.tls, server=True) if listener.tls else None
        self._slots = threading.Semaphore(store.settings.limits.associations)
        self._lock = threading.Lock()
        self._connections: dict[socket.socket, str] = {}
        self._rejections: Counter[str] = Counter()
        self._rejections_since = time.monotonic()
        self.address_family = socket.AF_INET6 if ":" in listener.host else socket.AF_INET
        try:
            super().__init__((listener.host, listener.port), socketserver.BaseRequestHandler)
        except OSError as error:
            raise CannotListen(
                f"cannot listen on {listener.host}:{listener.port}: {error.strerror}"
            ) from None

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=(0.1,), name="listener", daemon=True).start()

    def stop(self) -> None:
        """Senders in mid-transfer are cut off, and send again whatever was not acknowledged."""
        self.shutdown()
        self.server_close()
        with self._lock:
            for connection in self._connections:
                with suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """One address cannot use up the threads by connecting and saying nothing."""
        with self._lock:
            held = sum(address == client_address[0] for address in self._connections.values())
        return held < 2 * self._settings.limits.associations + 8

    def finish_request(self, request: Any, client_address: Any) -> None:
        address = client_address[0].removeprefix("::ffff:")
        with ExitStack() as stack:
            request.settimeout(REQUEST_TIMEOUT_S)
            if self._tls:
                wrapped = self._tls.wrap_socket(request, server_side=True, do_handshake_on_connect=False)
                request = stack.enter_context(wrapped)
            with self._lock:
                self._connections[request] = client_address[0]
            stack.callback(self._forget, request)
            connection = stack.enter_context(closing(Connection(request)))
            try:
                if self._tls:
                    request.do_handshake()
                agreement = negotiate(self._settings, connection.read_request(), address)
                if not self._slots.acquire(blocking=False):
                    raise Rejected(TOO_MANY, f"{agreement.caller} is over the limit of associations")
            except Rejected as rejection:
                self._record_rejection(address, str(rejection))
                connection.send(rejection.pdu)
            except OSError as error:
                self._record_rejection(address, logs.describe(error))
            else:
                stack.callback(self._slots.release)
                request.settimeout(IDLE_TIMEOUT_S)
                self._converse(connection, agreement, Transfer(agreement.caller, address))

    def handle_error(self, request: Any, client_address: Any) -> None:
        cause = logs.describe(sys.exception() or Exception())
        logs.warning("association broken", address=client_address[0], cause=cause)

    def _converse(self, connection: Connection, agreement: Agreement, transfer: Transfer) -> None:
        connection.peer_max_pdu = agreement.peer_max_pdu
        connection.send(agreement.pdu)
        try:
            while True:
                command = connection.read_command()
                if command.context_id not in agreement.contexts:
                    raise Broken("it used a presentation context that was not accepted")
                pieces = connection.read_data_set(command)
                status, comment = self._reception.answer(transfer, agreement, command, pieces)
                for _ in pieces:  # what was refused or is not wanted
                    pass
                connection.respond(command, status, comment)
        except Released:
            self._reception.end(transfer, released=True)
            connection.confirm_release()
        except Exception:
            self._reception.end(transfer, released=False)
            with suppress(OSError):
                connection.abort()
            raise

    def _forget(self, connection: socket.socket) -> None:
        with self._lock:
            del self._connections[connection]

    def _record_rejection(self, address: str, cause: str) -> None:
        with self._lock:
            if time.monotonic() - self._rejections_since > 60:
                self._rejections, self._rejections_since = Counter(), time.monotonic()
            self._rejections[address] += 1
            if self._rejections[address] > REJECTIONS_RECORDED:
                return
        logs.warning("association rejected", address=address, cause=cause)
        self._store.audit(address, "rejected", cause)
