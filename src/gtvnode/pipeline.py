"""One study in, results out. `gtvnode process` and the node's worker both run these steps.

They are separate so that the node can analyse the PET while the CT is still arriving, and write the report
after the DICOM objects have been delivered.
"""

import json
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import SimpleITK as sitk

from gtvnode.config.outputs import OutputSettings
from gtvnode.dicom_files.masks import label_map, read_masks
from gtvnode.dicom_files.pixels import read_hu
from gtvnode.dicom_files.rasterise import Mask
from gtvnode.dicom_files.report.page import report_page
from gtvnode.dicom_files.report.summary import write_refusal, write_summary
from gtvnode.dicom_files.result import Analysis, Result
from gtvnode.dicom_files.rois import Roi, make_rois
from gtvnode.dicom_files.rtstruct import write_rtstruct
from gtvnode.dicom_files.seg import write_seg
from gtvnode.dicom_files.selection import Study, open_study
from gtvnode.dicom_files.series import Series
from gtvnode.dicom_files.sr import write_sr
from gtvnode.dicom_files.suv import SuvImage, other_tracer, read_suv
from gtvnode.dicom_files.synthetic import write_study
from gtvnode.engine.findings import Findings
from gtvnode.engine.flags import NO_LESION, Flag, FlagCode
from gtvnode.engine.lesions import describe_mask
from gtvnode.engine.volumes import to_array
from gtvnode.errors import RefusedInput

__all__ = ["Analysis", "Result", "write_refusal"]

OBJECTS = ("rtstruct", "seg", "sr")
MIN_COVERED = 0.98


class Segmenter(Protocol):
    @property
    def needs_ct(self) -> bool: ...

    def find(self, suv: sitk.Image, ct: sitk.Image | None = None) -> Findings: ...


def analyse(pet: Series, segmenter: Segmenter, ct: Series | None = None) -> Analysis:
    return segment(pet, read_fdg_suv(pet), segmenter, ct)


def segment(pet: Series, suv: SuvImage, segmenter: Segmenter, ct: Series | None) -> Analysis:
    hu = read_hu(ct, pet.z_range_mm) if ct and segmenter.needs_ct else None
    return Analysis(pet, suv, segmenter.find(suv.image, hu))


def analyse_mask(study: Study, path: Path, patterns: Sequence[str] = ()) -> Analysis:
    """A given mask takes the network's place."""
    suv = read_fdg_suv(study.pet)
    regions = read_masks(path, suv.image, study.pet, patterns, study.series)
    masks = regions if patterns else _tumours(regions, path)
    used = {mask.number for mask in masks}
    unused = tuple(f"region {one.name}: it is not a GTV" for one in regions if one.number not in used)
    labels = label_map(masks, suv.image)
    findings = describe_mask(suv.image, labels)
    return Analysis(study.pet, suv, replace(findings, flags=tuple(_mask_flags(masks, labels))), unused)


def read_fdg_suv(pet: Series) -> SuvImage:
    if pet.first.pet and (sign := other_tracer(pet.first.pet)):
        raise RefusedInput(f"the tracer is not FDG: {sign}")
    if not pet.first.frame_of_reference_uid or not pet.first.study_uid:
        raise RefusedInput("the PET has no FrameOfReferenceUID or StudyInstanceUID for contours to refer to")
    return read_suv(pet)


def conclude(
    analysis: Analysis,
    ct: Series | None,
    settings: OutputSettings,
    flags: Sequence[Flag] = (),
    passed_over: Sequence[str] = (),
) -> Result:
    """Traces the lesions on the CT, of which only the headers are used, and gathers every flag."""
    pet, suv, findings = analysis.pet, analysis.suv, analysis.findings
    rois = make_rois(suv.image, findings, ct or pet, settings)
    gathered = [*suv.flags, *findings.flags, *flags]
    known = {flag.code for flag in gathered}
    gathered += [flag for flag in _study_flags(pet, ct, rois) if flag.code not in known]
    return Result(pet, ct, suv, findings, tuple(rois), tuple(gathered), (*passed_over, *analysis.passed_over))


def write_objects(
    result: Result, folder: Path, objects: Collection[str] = OBJECTS, predecessor: Path | None = None
) -> dict[str, Path]:
    """With no lesion there is no RTSTRUCT or SEG, and the SR says so."""
    writers: dict[str, Callable[[Result, Path], Path]] = {"sr": write_sr, "summary": write_summary}
    if result.lesions:
        writers = {"rtstruct": partial(write_rtstruct, predecessor=predecessor), "seg": write_seg, **writers}
    folder.mkdir(parents=True, exist_ok=True)
    return {name: write(result, folder / f"{name}.dcm") for name, write in writers.items() if name in objects}


def write_report(result: Result, folder: Path) -> None:
    labels = sitk.Image(result.findings.labels)
    source = result.findings.model.training_data if result.findings.model else "none, given mask"
    labels["ITK_FileNotes"] = f"Unapproved automatic contour. Training: {source}"[:79]  # NIfTI's limit
    sitk.WriteImage(labels, folder / "labels.nii.gz")
    (folder / "result.json").write_text(json.dumps(result.as_json(), indent=2) + "\n")
    (folder / "report.html").write_text(report_page(result), encoding="utf-8")


def warm_up() -> None:
    """Runs a tiny study through, so that the first real one does not pay for imports and caches."""
    suv = sitk.GaussianSource(sitk.sitkFloat32, [16] * 3, [8] * 3, [32] * 3, 8, spacing=[4] * 3) + 1
    with tempfile.TemporaryDirectory() as name:
        write_study(Path(name), suv)
        pet = open_study(Path(name)).pet
        image = read_suv(pet)
        analysis = Analysis(pet, image, describe_mask(image.image, image.image > 4))
        write_objects(conclude(analysis, None, OutputSettings()), Path(name))


def _tumours(masks: list[Mask], path: Path) -> list[Mask]:
    """A structure set also holds organs and the body, which must not come back as GTVs."""
    marked = [mask for mask in masks if mask.purpose == "GTV" or mask.name.upper().startswith("GTV")]
    if not marked and len(masks) > 1 and any(mask.purpose for mask in masks):
        names = ", ".join(mask.name for mask in masks)
        raise RefusedInput(
            f"no region of {path.name} is a GTV by name or type; choose with --roi from {names}"
        )
    return marked or masks


def _mask_flags(masks: Sequence[Mask], labels: sitk.Image) -> Iterator[Flag]:
    numbers = to_array(labels)
    if shared := [str(one.number) for one in masks if np.any(numbers[one.box][one.inside] != one.number)]:
        message = f"Regions overlap, and {', '.join(shared)} gave up the shared voxels to a smaller one."
        yield Flag(FlagCode.MASK_OVERLAP, message)
    yield from (flag for mask in masks for flag in mask.flags)


def _study_flags(pet: Series, ct: Series | None, rois: Sequence[Roi]) -> Iterator[Flag]:
    expected = pet.first.number_of_slices
    if expected and pet.slice_count < expected:
        yield Flag(
            FlagCode.PET_SHORT, f"The PET has {pet.slice_count} slices; its header announces {expected}."
        )
    if ct is None:
        yield Flag(FlagCode.NO_CT, "No CT shares the PET's frame of reference, so contours refer to the PET.")
    elif ct.gap:
        yield Flag(FlagCode.CT_GAP, f"{ct.gap}. Contours lie on the slices that are there.")
    if cut := [roi.name for roi in rois if ct and roi.lesion and roi.tracing.covered < MIN_COVERED]:
        message = f"The CT has no slices for part or all of {', '.join(cut)}; the RTSTRUCT lacks that part."
        yield Flag(FlagCode.CT_PARTIAL, message)
    if not rois:
        yield NO_LESION
