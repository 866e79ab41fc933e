"""Compares one returned structure set with what we sent.

Both are rasterised by the same code on one fine grid, so a contour that comes back unchanged has a Dice of 1.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import SimpleITK as sitk

from gtvnode.dicom_files.masks import label_map, read_masks
from gtvnode.dicom_files.outlines import Outline, OutlineSet, read_outlines
from gtvnode.dicom_files.rasterise import Mask, known_planes_mm, rasterise
from gtvnode.engine.volumes import array_spacing_mm, to_array, with_geometry
from gtvnode.errors import RefusedInput
from gtvnode.feedback.agreement import REDRAWN_MM, Agreement, is_same_outline, measure_agreement
from gtvnode.feedback.choosing import Choice, Drawn, Sent, choose_gtv, is_gtv_name
from gtvnode.feedback.inbox import stored_file
from gtvnode.feedback.kept import Kept, open_kept
from gtvnode.feedback.matching import match_exam
from gtvnode.storage.console_tables import Review
from gtvnode.storage.store import Store
from gtvnode.storage.tables import Job

MOST_ROIS = 64
PLANNING_SLICE_MM = 3  # a contour that is carried to a planning CT is redrawn on its slices
LEAST_REGISTERED_DICE = 0.1


@dataclass(frozen=True)
class Comparison:
    job: Job
    planning_frame_uid: str
    roi_names: list[str]
    agreement: Agreement
    doubt: str
    contour: sitk.Image  # the planner's, on the fine grid
    labels: sitk.Image  # and on the grid of the kept SUV


def compare(store: Store, review: Review) -> Comparison:
    """Raises Unmatched, or RefusedInput for a structure set that can never be compared."""
    drawn = read_outlines(stored_file(store, review))
    gtvs = _gtvs(store, drawn)
    frame_uid = gtvs[0].frame_of_reference_uid
    match = match_exam(store, review, frame_uid)
    results = [(job, kept) for job in match.jobs if (kept := open_kept(store, job))]
    if not results:
        raise RefusedInput(f"the images of job {match.jobs[0].id} are no longer kept (feedback.keep_days)")

    registered = match.to_pet is not None
    to_pet = np.eye(4) if match.to_pet is None else match.to_pet
    drawn_mm = np.concatenate([shape.extremes_mm for outline in gtvs for shape in outline.shapes])
    points_mm = [
        drawn_mm @ to_pet[:3, :3].T + to_pet[:3, 3],
        *(kept.contour_points_mm() for _, kept in results),
    ]
    grid = results[0][1].fine_grid(np.concatenate(points_mm))
    spacing_mm = array_spacing_mm(grid)
    unchanged_mm = REDRAWN_MM + (max(spacing_mm[0], PLANNING_SLICE_MM) if registered else 0)

    planes_mm = known_planes_mm(drawn)
    masks = [(outline, rasterise(drawn, outline, to_pet, grid, planes_mm)) for outline in gtvs]
    # A GTV elsewhere in the body was never ours to find.
    returned = {_drawn(mask, grid): outline for outline, mask in masks if mask.inside.any()}
    if not returned:
        raise RefusedInput("none of its GTVs lies in the head and neck")
    sent = [_sent(kept, grid) for _, kept in results]
    is_same = partial(is_same_outline, spacing_mm=spacing_mm, within_mm=unchanged_mm)
    choices = [choose_gtv(list(returned), one, [s for s in sent if s is not one], is_same) for one in sent]
    agreements = [
        measure_agreement(_joined(one.lesions, grid), _joined(choice.rois, grid), spacing_mm, unchanged_mm)
        for one, choice in zip(sent, choices, strict=True)
    ]
    # Of several results for one exam, the planner started from the one that is nearest.
    best = max(range(len(sent)), key=lambda k: agreements[k].dice)
    (job, kept), choice, agreement = results[best], choices[best], agreements[best]

    suv = kept.suv()
    on_pet = [
        replace(rasterise(drawn, returned[roi], to_pet, suv, planes_mm), number=1) for roi in choice.rois
    ]
    return Comparison(
        job,
        frame_uid if registered else "",
        [roi.name for roi in choice.rois],
        agreement,
        _doubt(choice, on_pet, agreement, registered),
        with_geometry(_joined(choice.rois, grid).astype(np.uint8), grid),
        label_map(on_pet, suv),
    )


def _gtvs(store: Store, drawn: OutlineSet) -> list[Outline]:
    gtvs = [one for one in drawn.outlines if one.shapes and is_gtv_name(one.name, store.settings.feedback)]
    if not gtvs:
        # The GTV may have another name, or be still to draw: that is not the same as deleting ours.
        raise RefusedInput(
            f"no ROI with contours is named like {', '.join(store.settings.feedback.roi_names)}"
        )
    if len(gtvs) > MOST_ROIS:
        raise RefusedInput(f"it has {len(gtvs)} GTVs; the limit is {MOST_ROIS}")
    if len({one.frame_of_reference_uid for one in gtvs}) > 1 or not gtvs[0].frame_of_reference_uid:
        raise RefusedInput("its GTVs do not name one frame of reference")
    return gtvs


def _sent(kept: Kept, grid: sitk.Image) -> Sent:
    masks = read_masks(kept.rtstruct, grid, None) if kept.lesions else []
    return Sent(
        [_drawn(mask, grid) for mask in masks if mask.number in kept.lesions],
        [_drawn(mask, grid) for mask in masks if mask.number not in kept.lesions],
    )


def _drawn(mask: Mask, grid: sitk.Image) -> Drawn:
    whole = np.zeros(to_array(grid).shape, bool)
    whole[mask.box] = mask.inside
    return Drawn(mask.name, whole)


def _joined(rois: Iterable[Drawn], grid: sitk.Image) -> np.ndarray:
    return reduce(np.logical_or, (roi.mask for roi in rois), np.zeros(to_array(grid).shape, bool))


def _doubt(choice: Choice, masks: Sequence[Mask], agreement: Agreement, registered: bool) -> str:
    if any(mask.clipped for mask in masks):
        return "the planner's GTV reaches beyond the kept images, and only the part within them was compared"
    if registered and agreement.automatic_ml and agreement.dice < LEAST_REGISTERED_DICE:
        return "the two hardly overlap, so the registration may be wrong"
    return choice.doubt
