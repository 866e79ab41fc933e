"""Claims jobs, has the engine work on them, and records what came of it."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from gtvnode.config.peers import ObjectKind
from gtvnode.dicom_files.series import Series
from gtvnode.dicom_node import logs
from gtvnode.dicom_node.engine_process import EngineFailure, EngineProcess
from gtvnode.dicom_node.extensions import Extensions
from gtvnode.dicom_node.loop import POLL_S, Loop
from gtvnode.dicom_node.task import Task
from gtvnode.storage import leases
from gtvnode.storage.jobs import get_job, result_folder
from gtvnode.storage.store import DatabaseUnavailable, Store
from gtvnode.storage.tables import Job, now

POSTPONE_S = 5.0
SHUTDOWN_GRACE_S = 15.0
REMEMBERED_JOBS = 4
FULL_DISK_MB = 16  # some libraries report a full disk as just another error

OnRegion = Callable[[tuple[float, float]], None]


class Worker:
    def __init__(
        self, store: Store, name: str, extensions: Extensions, on_outcome: Callable[[], None] = lambda: None
    ) -> None:
        self._store, self._name, self._on_outcome = store, name, on_outcome
        self._engine = EngineProcess(store.settings, extensions)
        self._lock = threading.Lock()
        self._parsed: dict[int, tuple[Series | None, Series | None]] = {}
        self._foreseen: dict[int, tuple[Series, OnRegion]] = {}
        self._segmented_ahead: dict[int, datetime] = {}  # the last such job, and when that ended
        self._job: Job | None = None
        self._model = ""
        self._loop = Loop("worker", self._work)
        self._heartbeat = Loop("heartbeat", self._renew_lease)
        self.has_started = threading.Event()  # the engine is warm, or has failed to start
        self.problem = ""

    def start(self) -> None:
        leases.release_all(self._store, self._name)
        self._loop.start()
        self._heartbeat.start()

    def stop(self) -> None:
        """Lets a job finish if it is quick about it, and hands it back otherwise."""
        self._loop.stop()
        if self._job:
            self._loop.join(SHUTDOWN_GRACE_S)
        self._engine.stop()
        self._loop.join(SHUTDOWN_GRACE_S)
        self._engine.stop()  # in case it was being started
        self._heartbeat.stop()
        with suppress(OSError):
            leases.release_all(self._store, self._name)

    def offer(self, job_id: int, pet: Series | None, ct: Series | None) -> None:
        """Says that a job is queued, and saves the engine from parsing its headers again."""
        with self._lock:
            self._foreseen.pop(job_id, None)
            self._parsed = dict([*self._parsed.items(), (job_id, (pet, ct))][-REMEMBERED_JOBS:])
        self._loop.wake()

    def foresee(self, job_id: int, pet: Series, on_region: OnRegion) -> None:
        """Says that a job's PET is whole. It is segmented ahead of time if nothing else is queued."""
        with self._lock:
            self._foreseen = dict([*self._foreseen.items(), (job_id, (pet, on_region))][-REMEMBERED_JOBS:])
        self._loop.wake()

    def _work(self) -> float:
        self._load_model()
        if self.problem:  # the job shows it, and waits
            if job := leases.claim(self._store, self._name):
                leases.postpone(self._store, job, self.problem, POSTPONE_S)
            return POSTPONE_S
        self._job = leases.claim(self._store, self._name)
        if self._job is None:
            return 0 if self._segment_ahead() else POLL_S
        try:
            self._run(self._job)
        except leases.LeaseLost:
            logs.info("job taken away", job=self._job.id)
        finally:
            self._job = None
        return 0

    def _load_model(self) -> None:
        try:
            model, self.problem = self._engine.load_model(), ""
            if model != self._model:
                self._model = model
                logs.info("model loaded", model=model)
        except EngineFailure as failure:
            self.problem = f"the model cannot be loaded: {failure.cause}"
            if not self._loop.is_stopping:
                logs.warning("model cannot be loaded", cause=failure.cause)
        self.has_started.set()

    def _segment_ahead(self) -> bool:
        with self._lock:
            if not self._foreseen:
                return False
            job_id = next(iter(self._foreseen))
            pet, on_region = self._foreseen.pop(job_id)
        with suppress(EngineFailure):  # the job itself will meet the failure, and count it
            if region_mm := self._engine.call("prepare", pet):
                on_region(region_mm)
        self._segmented_ahead = {job_id: now()}
        return True

    def _run(self, job: Job) -> None:
        try:
            task = self._task(job)
            if job.result_folder or self._process(job, task):
                began = time.perf_counter()
                self._engine.call("report", replace(task, pet=None, ct=None))
                leases.record_report(self._store, job, time.perf_counter() - began)
        except (EngineFailure, OSError) as error:
            failure = error if isinstance(error, EngineFailure) else EngineFailure(logs.describe(error))
            if self._loop.is_stopping:
                return
            if failure.disk_is_full or isinstance(error, DatabaseUnavailable) or self._is_disk_full():
                leases.postpone(self._store, job, failure.cause, POSTPONE_S)
                logs.warning("job postponed", job=job.id, cause=failure.cause)
            else:
                state = leases.record_failure(self._store, job, failure.cause).state
                logs.warning("attempt failed", job=job.id, state=state, cause=failure.cause)

    def _process(self, job: Job, task: Task) -> bool:
        """True if there is a result to report on."""
        queued_at = job.queued_at or now()
        # Time in the queue while the job's own PET was being segmented counts as analysis.
        ahead_s = max((self._segmented_ahead.get(job.id, queued_at) - queued_at).total_seconds(), 0)
        timings_s = {"queue": (now() - queued_at).total_seconds() - ahead_s}
        outcome: leases.Outcome = self._engine.call("process", task)
        timings_s |= outcome.timings_s | {"analyse": outcome.timings_s.get("analyse", 0) + ahead_s}
        leases.record_outcome(self._store, job, task.folder, replace(outcome, timings_s=timings_s))
        self._on_outcome()
        if outcome.refusal:
            logs.warning("job refused", job=job.id, cause=outcome.refusal)
        else:
            logs.info("job processed", job=job.id, lesions=outcome.lesion_count, model=outcome.model)
        self._store.spool.remove_other_results(task.folder)
        return not outcome.refusal

    def _task(self, job: Job) -> Task:
        spool = self._store.spool
        with self._lock:
            pet, ct = self._parsed.pop(job.id, (None, None))
        return Task(
            exam_folder=spool.exam_folder(job.exam_key),
            images=spool.read_input(job.id),
            folder=result_folder(self._store, job) or spool.new_result_folder(job.id, job.claims),
            wants_summary=any(ObjectKind.SUMMARY in d.objects for d in self._store.settings.destinations),
            predecessor=self._earlier_structure_set(job),
            pet=pet,
            ct=ct,
        )

    def _earlier_structure_set(self, job: Job) -> Path | None:
        while job.supersedes_id:
            job = get_job(self._store, job.supersedes_id)
            if ObjectKind.RTSTRUCT in job.objects and (folder := result_folder(self._store, job)):
                return folder / "rtstruct.dcm"
        return None

    def _is_disk_full(self) -> bool:
        return self._store.spool.free_mb() < FULL_DISK_MB

    def _renew_lease(self) -> float:
        if job := self._job:
            with suppress(leases.LeaseLost):
                leases.renew(self._store, job)
        return self._store.settings.worker.lease_s / 4
