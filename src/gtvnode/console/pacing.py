"""Spaces requests out while the node works on a study.

A low priority is not enough: the network's threads wait for each other, so one that shares its core with
the console holds them all up.
"""

import asyncio
import time

from fastapi.concurrency import run_in_threadpool
from sqlalchemy import select

from gtvnode.storage.store import Store
from gtvnode.storage.tables import Job

GAP_S = 0.15
RECEIVING_S = 0.3  # since the last image came


class Pacer:
    """A request after a pause never waits, so only fast scrolling feels this, and only for a moment."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._turn = asyncio.Lock()
        self._last = float("-inf")

    async def wait(self) -> None:
        async with self._turn:
            early_s = self._last + GAP_S - time.monotonic()
            if early_s > 0 and await run_in_threadpool(self._node_is_working):
                await asyncio.sleep(early_s)
            self._last = time.monotonic()

    def _node_is_working(self) -> bool:
        if time.time() - self._store.spool.incoming.stat().st_mtime < RECEIVING_S:
            return True
        with self._store.read() as session:
            return (
                session.scalar(select(Job.id).where(Job.needs_worker, Job.worker != "").limit(1)) is not None
            )
