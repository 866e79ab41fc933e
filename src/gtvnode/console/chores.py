"""What the console's process does: serves the pages, and meanwhile keeps up with feedback and alerts."""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection

import SimpleITK as sitk
from sqlalchemy import select

from gtvnode.alerts import Alerter
from gtvnode.config.settings import Settings
from gtvnode.console.process import PeerCheck
from gtvnode.errors import RefusedInput
from gtvnode.feedback.inbox import remove_old_planning_objects
from gtvnode.feedback.kept import open_kept, prepare_view, remove_old_kept_images
from gtvnode.feedback.reviewing import review_waiting, update_dataset
from gtvnode.storage.jobs import get_job
from gtvnode.storage.store import Store
from gtvnode.storage.tables import Job

NICENESS = 15
PAUSE_AFTER_FAULT_S = 30

log = logging.getLogger(__name__)


def run_chores(
    settings: Settings, listening: socket.socket | None, lifeline: Connection, check_peer: PeerCheck
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the node hears Ctrl-C too, and then ends this process
    threading.Thread(target=_end_with_the_node, args=(lifeline,), daemon=True).start()
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    store = Store(settings)
    serve: Callable[[], object] = threading.Event().wait
    if listening:
        from gtvnode.console.app import make_server

        serve = partial(make_server(store, check_peer).run, [listening])
    os.nice(NICENESS)  # on Linux this holds for one thread and those it starts, so it comes before them
    chores: dict[str, tuple[float, Callable[[], None]]] = {
        "feedback": (0.5, partial(_learn, store)),
        "alerts": (10, Alerter(store).check),
        "retention": (6 * 3600, partial(_forget, store)),
    }
    if listening:
        chores["views"] = (2, partial(_prepare_views, store, set()))
    for name, (every_s, chore) in chores.items():
        threading.Thread(target=_repeat, args=(name, every_s, chore), name=name, daemon=True).start()
    serve()


def _end_with_the_node(lifeline: Connection) -> None:
    lifeline.poll(None)
    os._exit(0)  # every chore picks up where it was cut off


def _repeat(name: str, every_s: float, chore: Callable[[], None]) -> None:
    while True:
        try:
            chore()
        except Exception:
            log.exception("%s failed, and will be tried again", name)
            time.sleep(PAUSE_AFTER_FAULT_S)
        else:
            time.sleep(every_s)


def _learn(store: Store) -> None:
    review_waiting(store)
    update_dataset(store)


def _forget(store: Store) -> None:
    remove_old_kept_images(store)
    remove_old_planning_objects(store)


def _prepare_views(store: Store, done: set[int]) -> None:
    """While the CT is still there, and before anybody has to wait for it."""
    latest = select(Job.id, Job.needs_worker, Job.lesion_count).order_by(Job.id.desc()).limit(200)
    with store.read() as session:
        ready = {
            job_id for job_id, busy, lesions in session.execute(latest) if not busy and lesions is not None
        }
    done &= ready
    for job_id in sorted(ready - done, reverse=True):
        job = get_job(store, job_id)
        done.add(job_id)
        if kept := open_kept(store, job):
            with suppress(RefusedInput):  # the viewer then shows the PET alone
                prepare_view(store, job, kept)
