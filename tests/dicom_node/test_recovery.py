"""The engine fails, the node is killed, workers die. The longer runs are in benchmarks/."""

import signal
from functools import partial
from pathlib import Path

import faults
import load
import mutations
import pytest
from databases import postgres, postgres_url  # noqa: F401
from rig import (
    NodeProcess,
    Receiver,
    Threshold,
    check_results,
    small_study,
    storescu,
    wait_until,
    write_config,
)
from running_nodes import BUG, CRASH, HANG, KILLED, NO_TIMERS, OUT_OF_MEMORY, broken_while_there, running_node

from gtvnode.dicom_node.engine_steps import EngineSteps
from gtvnode.dicom_node.extensions import Extensions
from gtvnode.storage import jobs, leases
from gtvnode.storage.model_registry import ModelRegistry
from gtvnode.storage.store import Store


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with running_node(tmp_path_factory.mktemp("engine"), worker={"attempts": 1, "timeout_s": 8}) as running:
        yield running


@pytest.mark.parametrize(
    ("order", "cause"),
    [(CRASH, "crashed"), (HANG, "hung"), (OUT_OF_MEMORY, "memory"), (KILLED, "memory"), (BUG, "ValueError")],
)
def test_a_failing_engine_costs_that_job_and_not_the_next(node, order, cause):
    doomed, good = node.study(suv_max=order), node.study()
    node.send(doomed.ct + doomed.pet)
    job = node.settled(doomed)
    assert job.state == "failed" and cause in job.note and "SECRET" not in job.note
    node.send(good.files)
    assert node.settled(good).state == "delivered"


def test_an_interrupted_report_is_written_later_for_the_same_result(node):
    study = node.study()
    node.send(study.files)
    job = node.settled(study)
    report = jobs.result_folder(node.store, job) / "report.html"
    report.unlink()
    with node.store.write() as session:
        session.merge(job).needs_worker = True
    assert node.settled(study).result_folder == job.result_folder
    assert report.exists() and len(node.received(study)) == 3


def test_jobs_wait_visibly_for_a_model_that_cannot_be_loaded(tmp_path):
    marker = tmp_path / "broken"
    marker.touch()
    with running_node(tmp_path, make_segmenter=partial(broken_while_there, marker)) as node:
        study = node.study()
        node.send(study.files)
        assert node.waiting(study, "its weights are damaged").attempts == 0
        marker.unlink()
        assert node.settled(study).state == "delivered"


def test_the_engine_follows_the_registry_and_loads_each_model_once(node, monkeypatch):
    answers, loaded = iter(map(Path, ("old", "old", "new", "new"))), []
    monkeypatch.setattr(ModelRegistry, "active", lambda _: next(answers))
    extensions = Extensions(make_segmenter=lambda folder: loaded.append(folder.name) or Threshold(folder))
    steps = EngineSteps(node.store.settings, extensions)
    for _ in range(4):
        steps.load_model()
    assert loaded == ["old", "new"]


def test_kills_outages_and_a_full_disk_lose_nothing(tmp_path):
    found, tally = faults.run(tmp_path, kills=5, seed=1)
    assert found == [] and tally["studies"] >= 2


def test_many_senders_at_once(tmp_path):
    assert load.run(tmp_path, senders=20, study_count=20)[0] == []


def test_mutated_objects(tmp_path):
    found, tally, _ = mutations.run(tmp_path, count=30, seed=1)
    assert found == [] and tally["accepted"] and tally["refused at once, with a reason"]


def test_workers_share_jobs_on_postgresql_and_take_over_from_a_dead_one(tmp_path, postgres_url):  # noqa: F811
    studies = [small_study(tmp_path, number) for number in range(8)]
    with Receiver() as receiver:
        tables = {
            "database_url": postgres_url,
            "assembly": NO_TIMERS,
            "worker": {"lease_s": 4, "attempts": 20},
        }
        config = write_config(tmp_path / "gtvnode.toml", destinations=[receiver.destination()], **tables)
        with NodeProcess(config) as node:
            node.engine().send_signal(signal.SIGSTOP)  # leaves the jobs to the others
            storescu(node.port, [file for study in studies for file in study.files])
            wait_until(lambda: [job.state for job in node.jobs()].count("queued") >= len(studies) - 1)
            store = Store(node.settings)
            abandoned = leases.claim(store, "a worker that dies")
            with NodeProcess(config, "worker"), NodeProcess(config, "worker"):
                node.settled_jobs(len(studies))
            node.engine().send_signal(signal.SIGCONT)
    events = jobs.list_audit(store, limit=1000)
    store.close()
    processed = [event for event in events if event.action == "processed"]
    assert sorted(event.job_id for event in processed) == list(range(1, len(studies) + 1))
    assert "node" not in {event.actor for event in processed}
    assert any(event.job_id == abandoned.id and "died" in event.detail for event in events)
    assert check_results(studies, receiver) == []
