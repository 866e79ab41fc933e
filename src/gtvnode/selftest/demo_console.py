"""A node and its console, filled with simulated studies and a simulated planner's answers."""

import secrets
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pydicom
import SimpleITK as sitk

from gtvnode import pipeline
from gtvnode.config.outputs import OutputSettings
from gtvnode.config.settings import Settings
from gtvnode.console.process import ConsoleProcess
from gtvnode.dicom_files.selection import open_study
from gtvnode.dicom_node.extensions import Extensions, load_segmenter
from gtvnode.dicom_node.logs import log_to_stderr
from gtvnode.dicom_node.sending import check_peer
from gtvnode.engine.lesions import describe_mask
from gtvnode.engine.volumes import resample_like
from gtvnode.feedback.inbox import keep_planning_object
from gtvnode.feedback.kept import keep_images
from gtvnode.selftest.demo import simulate_study
from gtvnode.selftest.loopback import Loopback, free_port, loopback_node
from gtvnode.storage.console_tables import Role
from gtvnode.storage.users import add_user
from gtvnode.trainer.simulator import DEMO_SEED

STUDIES = 5
USER = "demo"


@dataclass(frozen=True)
class DemoConsole:
    url: str
    user: str
    password: str


@contextmanager
def loopback_site(
    folder: Path, make_segmenter: Callable[[Path], Any] = load_segmenter, **tables: Any
) -> Iterator[Loopback]:
    """A loopback node with all that `serve` adds to it: feedback, alerts and the console."""
    keep = partial(
        keep_planning_object, Settings(data_dir=folder / "data", database_url=tables.get("database_url"))
    )
    extensions = Extensions(make_segmenter, keep_images, keep)
    with (
        loopback_node(folder, extensions, **{"console": {"port": free_port()}} | tables) as loopback,
        ConsoleProcess(loopback.settings, check_peer, log_to_stderr),
    ):
        yield loopback


@contextmanager
def demo_console(progress: Callable[[str], None]) -> Iterator[DemoConsole]:
    with tempfile.TemporaryDirectory(prefix="gtvnode-") as name, loopback_site(Path(name)) as loopback:
        password = secrets.token_urlsafe(12)
        add_user(loopback.store, USER, password, Role.ADMIN, "demo")
        for number, seed in enumerate(range(DEMO_SEED + STUDIES - 1, DEMO_SEED - 1, -1), 1):
            folder = Path(name) / f"study-{seed}"
            study = simulate_study(folder, seed)
            loopback.send(study.files)
            loopback.wait_for_job(study.pet_series_uid)
            if number > 1:  # one is left for the planner to get to
                loopback.send(_approved_truth(folder, study.truth))
            progress(f"Contoured simulated study {number} of {STUDIES}")
        assert loopback.settings.console is not None
        yield DemoConsole(loopback.settings.console.url, USER, password)


def _approved_truth(folder: Path, truth: sitk.Image) -> list[Path]:
    """The structure set of a planner who draws exactly what was simulated. None if that is nothing."""
    study = open_study(folder)
    suv = pipeline.read_fdg_suv(study.pet)
    findings = describe_mask(suv.image, resample_like(truth, suv.image, sitk.sitkNearestNeighbor))
    result = pipeline.conclude(
        pipeline.Analysis(study.pet, suv, findings), study.ct, OutputSettings(lesion_name="GTV{n}")
    )
    paths = list(pipeline.write_objects(result, folder / "planner", ["rtstruct"]).values())
    for path in paths:
        drawn = pydicom.dcmread(path)
        drawn.StructureSetLabel, drawn.ApprovalStatus = "SIMULATED", "APPROVED"
        drawn.save_as(path)
    return paths
