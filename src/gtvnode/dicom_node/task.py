"""What a worker hands to its engine for one job."""

from dataclasses import dataclass
from pathlib import Path

from gtvnode.dicom_files.series import Series
from gtvnode.storage.spool import JobInput


@dataclass(frozen=True)
class Task:
    exam_folder: Path
    images: JobInput
    folder: Path  # for the results
    wants_summary: bool
    predecessor: Path | None  # the structure set that this job's supersedes
    # The headers as the listener parsed them. Without them, the engine reads the files.
    pet: Series | None = None
    ct: Series | None = None
