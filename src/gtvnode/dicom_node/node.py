"""The whole service: listener, assembler, worker, couriers and retention."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from gtvnode.config.settings import Settings
from gtvnode.dicom_node import logs
from gtvnode.dicom_node.assembler import Assembler
from gtvnode.dicom_node.courier import Courier
from gtvnode.dicom_node.extensions import Extensions
from gtvnode.dicom_node.listener import CannotListen, Listener
from gtvnode.dicom_node.loop import Loop
from gtvnode.dicom_node.reception import Reception
from gtvnode.dicom_node.worker import Worker
from gtvnode.storage import deliveries
from gtvnode.storage.retention import remove_old_images
from gtvnode.storage.store import Store

OWN_WORKER = "node"  # one node has a data folder, so after a restart this name's jobs are free at once
RETENTION_INTERVAL_S = 600
LONGEST_REVIEW_S = 120
STOP_TIMEOUT_S = 10


class Node:
    """Listens from the start of a `with` block, and stops cleanly at its end."""

    def __init__(self, settings: Settings, extensions: Extensions | None = None) -> None:
        self.store = Store(settings)
        self._extensions = extensions or Extensions()
        self._couriers = [Courier(self.store, destination).loop for destination in settings.destinations]
        self.worker = Worker(self.store, OWN_WORKER, self._extensions, self._wake_couriers)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.callback(self.store.close)
            stack.enter_context(_sole_use(self.store.settings.data_dir))
            self.store.spool.clear_incoming()
            deliveries.resume(self.store)
            self._assembler = Assembler(self.store, self.worker)
            listener = Listener(self.store, Reception(self.store, self._assembler, self._extensions))
            for loop in (*self._couriers, Loop("retention", self._apply_retention), self._assembler.loop):
                loop.start()
                stack.callback(loop.join, STOP_TIMEOUT_S)
                stack.callback(loop.stop)
            stack.callback(self.worker.stop)
            listener.start()
            stack.callback(listener.stop)
            self.worker.start()
            self._running = stack.pop_all()
        own = self.store.settings.listener
        logs.info("listening", ae_title=own.ae_title, host=own.host, port=own.port, tls=own.tls)
        return self

    def __exit__(self, *_: object) -> None:
        self._running.close()

    def is_healthy(self) -> bool:
        """The engine and the peers have timeouts of their own. This catches a disk or database that hangs."""
        return not self._assembler.loop.is_stuck(LONGEST_REVIEW_S)

    def _wake_couriers(self) -> None:
        for courier in self._couriers:
            courier.wake()

    def _apply_retention(self) -> float:
        if removed := remove_old_images(self.store):
            logs.info("old images removed", exams=removed)
        return RETENTION_INTERVAL_S


def is_running(data_dir: Path) -> bool:
    try:
        with _sole_use(data_dir):
            return False
    except CannotListen:
        return True


@contextmanager
def _sole_use(data_dir: Path) -> Iterator[None]:
    with (data_dir / "node.lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CannotListen(
                f"another node is using {data_dir}; add workers with `gtvnode worker`"
            ) from None
        yield
