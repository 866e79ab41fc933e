import asyncio
import os

import pytest

from gtvnode.config.settings import Settings
from gtvnode.console import pacing
from gtvnode.storage.store import Store
from gtvnode.storage.tables import Job


@pytest.mark.parametrize(("doing", "pauses"), [("nothing", 0), ("receiving", 2), ("computing", 2)])
def test_requests_wait_only_after_another_and_only_while_the_node_works(tmp_path, monkeypatch, doing, pauses):
    store, slept = Store(Settings(data_dir=tmp_path)), []
    if doing != "receiving":
        os.utime(store.spool.incoming, (0, 0))
    with store.write() as session:
        session.add(Job(state="running", source="", needs_worker=doing == "computing", worker="node"))

    async def sleep(seconds):
        slept.append(seconds)

    async def three_requests():
        pacer = pacing.Pacer(store)
        await asyncio.gather(*(pacer.wait() for _ in range(3)))

    monkeypatch.setattr(pacing, "GAP_S", 3600)
    monkeypatch.setattr(pacing, "RECEIVING_S", 3600)
    monkeypatch.setattr(pacing.asyncio, "sleep", sleep)
    asyncio.run(three_requests())
    assert len(slept) == pauses
