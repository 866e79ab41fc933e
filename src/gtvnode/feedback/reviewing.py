"""Works through the structure sets that have come, and keeps the site's data set in step with them."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sqlalchemy import ColumnElement, func, select, update

from gtvnode.engine.volumes import read_image, to_array
from gtvnode.errors import RefusedInput
from gtvnode.feedback.comparison import Comparison, compare
from gtvnode.feedback.inbox import stored_file
from gtvnode.feedback.kept import open_kept, write_image
from gtvnode.feedback.matching import Unmatched
from gtvnode.feedback.records import settle
from gtvnode.storage.console_tables import Approval, Registration, Review, ReviewState
from gtvnode.storage.datasets import Dataset
from gtvnode.storage.jobs import get_job
from gtvnode.storage.store import Store
from gtvnode.storage.tables import AuditEvent, Job

MOST_ATTEMPTS = 3

log = logging.getLogger(__name__)


def contour_file(store: Store, review: Review) -> Path:
    return stored_file(store, review).with_suffix(".contour.nii.gz")


def review_waiting(store: Store) -> None:
    """Takes what is new, and what a registration or a result that came since may have changed."""
    of_patient = Job.patient_id == Review.patient_id
    results = _of_patient(func.count(), of_patient & Job.lesion_count.is_not(None))
    last_registration = _of_patient(func.max(Registration.id), Registration.patient_id == Review.patient_id)
    unmatched = Review.state == ReviewState.UNMATCHED
    newly_registered = select(Review.id).join(
        Registration,
        (Registration.patient_id == Review.patient_id) & (Registration.id > Review.last_registration_id),
    )
    due = (
        select(Review.id).where(Review.state == ReviewState.WAITING)
        .union(
            select(Review.id).where(unmatched, results > Review.results_seen),
            newly_registered.where(unmatched | (Review.planning_frame_uid != "")),
        )
    )  # fmt: skip
    # A result's images are kept only once its report has been written.
    busy = select(Job.id).where(of_patient, Job.needs_worker).exists()
    query = select(Review, results, last_registration).where(Review.id.in_(due), ~busy).order_by(Review.id)
    with store.read() as session:
        found = session.execute(query).all()
    for review, count, registration_id in found:
        _review(store, review, {"results_seen": count, "last_registration_id": registration_id})


def update_dataset(store: Store) -> None:
    """An OSError leaves the case due, so that it is added once the disk is back."""
    if (folder := store.settings.feedback.dataset) is None:
        return
    # Additions first: a case that is replaced keeps its name and its split.
    due = select(Review).where(Review.training_due).order_by(Review.counted.desc(), Review.id)
    with store.read() as session:
        reviews = session.scalars(due).all()
    for review in reviews:
        changes: dict[str, Any] = {"training_due": False, "case_name": ""}
        try:
            if review.counted and not review.untrainable:
                changes["case_name"] = _add_case(store, review, folder)
            elif review.case_name:
                _withdraw_case(store, review, folder)
        except RefusedInput as refusal:
            changes["untrainable"] = str(refusal)
        _change(store, review, changes)


def _of_patient(total: ColumnElement[int], condition: ColumnElement[bool]) -> ColumnElement[int]:
    return func.coalesce(select(total).where(condition).correlate(Review).scalar_subquery(), 0)


def _review(store: Store, review: Review, seen: dict[str, int]) -> None:
    # Counted first, so that a file which brings this process down cannot do so for ever.
    _change(store, review, {"attempts": review.attempts + 1})
    try:
        if review.attempts >= MOST_ATTEMPTS:
            raise RefusedInput(f"comparing it failed {MOST_ATTEMPTS} times: see the log")
        if review.approval == Approval.REJECTED:
            raise RefusedInput("the planner rejected it")
        outcome = _recorded(store, review, compare(store, review))
    except RefusedInput as refusal:
        state = ReviewState.UNMATCHED if isinstance(refusal, Unmatched) else ReviewState.SKIPPED
        note = str(refusal).replace(stored_file(store, review).name, "the structure set")
        outcome = {"state": state, "note": note}
        if review.state == ReviewState.COMPARED and state == ReviewState.SKIPPED:
            outcome = {}  # its files have expired, which does not undo the comparison
    except OSError:
        _change(store, review, {"attempts": review.attempts})  # a full disk is not this file's fault
        raise
    with store.write() as session:
        session.execute(update(Review).where(Review.id == review.id).values(attempts=0, **seen, **outcome))
        current = session.get_one(Review, review.id)
        settle(session, current, training=store.settings.feedback.dataset is not None)
        if current.state != review.state:
            action, detail = f"structure set {current.state}", review.sop_instance_uid
            session.add(AuditEvent(actor="feedback", action=action, detail=detail, job_id=current.job_id))
    log.info("structure set %d is %s", review.id, current.state)


def _recorded(store: Store, review: Review, found: Comparison) -> dict[str, Any]:
    job, unchanged = found.job, found.agreement.unchanged
    if unchanged and review.approval != Approval.APPROVED:
        return {"state": ReviewState.ECHO, "note": "", "job_id": job.id}
    write_image(found.contour, contour_file(store, review))
    write_image(found.labels, _labels_file(store, review))
    reasons = {
        "it is not approved": review.approval != Approval.APPROVED,
        "it was approved unchanged": unchanged,
        "the comparison is in doubt": found.doubt,
        "its GTV holds no voxel of the PET": not to_array(found.labels).any(),
    }
    return asdict(found.agreement) | {
        "state": ReviewState.COMPARED,
        "note": found.doubt,
        "job_id": job.id,
        "month": f"{job.created_at.astimezone():%Y-%m}",
        "scanner": job.scanner,
        "model": job.model,
        "planning_frame_uid": found.planning_frame_uid,
        "roi_names": found.roi_names,
        "untrainable": next((reason for reason, holds in reasons.items() if holds), ""),
    }


def _labels_file(store: Store, review: Review) -> Path:
    return stored_file(store, review).with_suffix(".labels.nii.gz")


def _add_case(store: Store, review: Review, folder: Path) -> str:
    job = get_job(store, review.job_id or 0)
    kept, dataset = open_kept(store, job), Dataset.open_or_create(folder)
    if kept is None:
        raise RefusedInput("the job's images are no longer kept")
    if len(dataset.classes) > 2:
        raise RefusedInput("the data set tells primaries from nodes, and a planner's GTV does not")
    labels = read_image(_labels_file(store, review))
    case = dataset.add(kept.suv(), labels, patient_id=job.patient_id, centre=job.scanner, replace=True)
    store.audit("feedback", "training case added", case.name, job.id)
    return case.name


def _withdraw_case(store: Store, review: Review, folder: Path) -> None:
    heir = select(Review.id).where(
        Review.patient_id == review.patient_id, Review.case_name == review.case_name, Review.id != review.id
    )
    with store.read() as session:
        is_replaced = session.scalar(heir) is not None
    if not is_replaced:
        Dataset(folder).remove(review.case_name)
        store.audit("feedback", "training case removed", review.case_name, review.job_id)


def _change(store: Store, review: Review, values: dict[str, Any]) -> None:
    with store.write() as session:
        session.execute(update(Review).where(Review.id == review.id).values(values))
