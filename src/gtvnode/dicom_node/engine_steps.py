"""What runs inside the engine's process: the pipeline's stages, with the model kept warm."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gtvnode import pipeline
from gtvnode.config.peers import ObjectKind
from gtvnode.config.settings import Settings
from gtvnode.dicom_files.header import read_header
from gtvnode.dicom_files.series import Series
from gtvnode.dicom_node.exam import digest
from gtvnode.dicom_node.extensions import Extensions
from gtvnode.dicom_node.task import Task
from gtvnode.errors import RefusedInput
from gtvnode.storage.leases import Outcome
from gtvnode.storage.model_registry import ModelRegistry
from gtvnode.storage.spool import hashed, sync_folder

ALWAYS_WRITTEN = (ObjectKind.RTSTRUCT, ObjectKind.SEG, ObjectKind.SR)
FINGERPRINT = "fingerprint"


class EngineSteps:
    def __init__(self, settings: Settings, extensions: Extensions) -> None:
        self._outputs, self._extensions = settings.outputs, extensions
        self._registry = ModelRegistry(settings.data_dir)
        self._model: Path | None = None
        self._segmenter: Any = None
        # One of each, so that memory stays that of the largest study.
        self._prepared: dict[str, pipeline.Analysis] = {}
        self._unreported: dict[Path, pipeline.Result] = {}
        pipeline.warm_up()

    def load_model(self) -> str:
        """Follows the registry. Returns the model's name."""
        active = self._registry.active()
        if active != self._model:
            self._model, self._segmenter, self._prepared = None, None, {}
            self._segmenter = self._extensions.make_segmenter(active)
            self._segmenter.warm_up()
            self._model = active
        return str(self._segmenter.identity.name)

    def prepare(self, pet: Series) -> tuple[float, float] | None:
        """Segments a PET whose CT is still to come. Returns the height of its head and neck."""
        if self._segmenter.needs_ct:
            return None
        self._prepared, key = {}, _identity(pet)
        try:
            self._prepared[key] = pipeline.analyse(pet, self._segmenter)
        except RefusedInput:  # the job will say so
            return None
        region = self._prepared[key].findings.region
        return (region.lower_mm[2], region.upper_mm[2]) if region else None

    def process(self, task: Task) -> Outcome:
        """Writes the DICOM objects, and returns once they are on disk."""
        timings_s: dict[str, float] = {}
        pet, ct = _series(task)
        try:
            if task.images.refusal:
                raise RefusedInput(task.images.refusal)
            with _timed(timings_s, "analyse"):
                result = self._result(task, pet, ct)
            with _timed(timings_s, "write"):
                kinds = (*ALWAYS_WRITTEN, ObjectKind.SUMMARY) if task.wants_summary else ALWAYS_WRITTEN
                written = pipeline.write_objects(result, task.folder, kinds, task.predecessor)
                (task.folder / FINGERPRINT).write_text(_fingerprint(result))
                sync_folder(task.folder)
        except RefusedInput as refusal:
            return _refuse(task, pet, str(refusal))
        self._unreported = {task.folder: result}
        return Outcome(
            objects=[*([ObjectKind.CT] if ct else []), ObjectKind.PET, *written],
            timings_s=timings_s,
            model=self._segmenter.identity.name,
            lesion_count=len(result.findings.lesions),
            flags=[asdict(flag) for flag in result.flags],
        )

    def report(self, task: Task) -> None:
        """After an interruption the result is computed again, and must be the one that was sent."""
        result = self._unreported.pop(task.folder, None) or self._result(task, *_series(task))
        if _fingerprint(result) != (task.folder / FINGERPRINT).read_text():
            raise RefusedInput("the model changed before the report was written")
        pipeline.write_report(result, task.folder)
        if self._extensions.after_result:
            self._extensions.after_result(result, task.folder)
        sync_folder(task.folder)

    def _result(self, task: Task, pet: Series, ct: Series | None) -> pipeline.Result:
        analysis = self._prepared.pop(_identity(pet), None)
        analysis = analysis or pipeline.analyse(pet, self._segmenter, ct)
        return pipeline.conclude(analysis, ct, self._outputs, passed_over=task.images.passed_over)


def _series(task: Task) -> tuple[Series, Series | None]:
    if task.pet:
        return task.pet, task.ct
    pet, ct = (
        tuple(read_header(task.exam_folder / name) for name in names)
        for names in (task.images.pet, task.images.ct)
    )
    return Series(pet), Series(ct) if ct else None


def _refuse(task: Task, series: Series, reason: str) -> Outcome:
    for partial in task.folder.iterdir():
        partial.unlink()
    if task.wants_summary:
        pipeline.write_refusal(series, reason, task.folder)
        sync_folder(task.folder)
    return Outcome(objects=[ObjectKind.SUMMARY] if task.wants_summary else [], refusal=reason)


def _identity(pet: Series) -> str:
    return hashed(str(pet.first.path.parent), digest(pet.headers))


def _fingerprint(result: pipeline.Result) -> str:
    return hashed(repr(result.findings.model), repr(result.findings.lesions))


@contextmanager
def _timed(timings_s: dict[str, float], stage: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    timings_s[stage] = time.perf_counter() - began
