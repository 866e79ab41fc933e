"""What planning systems send back, over DICOM to a real node. Expected figures come from polygon areas."""

import json
import os
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
import pytest
import shapely
import SimpleITK as sitk
from planner import (
    area,
    grown,
    joined,
    polygon_dice,
    read_rois,
    shifted,
    write_registration,
    write_structure_set,
)
from pydicom.uid import generate_uid
from scipy.spatial.transform import Rotation
from sites import NODE, PRIMARY, Threshold, contour, write_patient
from sqlalchemy import delete, select

from gtvnode.config.settings import Settings
from gtvnode.dicom_files.synthetic import SyntheticStudy
from gtvnode.dicom_node.extensions import Extensions
from gtvnode.feedback.inbox import keep_planning_object, remove_old_planning_objects, stored_file
from gtvnode.feedback.kept import keep_images, open_kept, remove_old_kept_images
from gtvnode.feedback.quality import assess_quality
from gtvnode.feedback.reviewing import review_waiting, update_dataset
from gtvnode.selftest.loopback import Loopback, loopback_node
from gtvnode.storage.console_tables import Registration, Review
from gtvnode.storage.datasets import Dataset
from gtvnode.storage.jobs import retry
from gtvnode.storage.tables import Job

TO_PLANNING_CT = np.eye(4)
TO_PLANNING_CT[:3, :3] = Rotation.from_euler("xyz", (6, -4, 9), degrees=True).as_matrix()
TO_PLANNING_CT[:3, 3] = (14, -22, 310)
PLANNING_FRAME = generate_uid()
ON_PLANNING_CT = {"to_frame": TO_PLANNING_CT, "FrameOfReferenceUID": PLANNING_FRAME}


@dataclass
class Exam:
    node: Loopback
    job: Job
    ours: Path  # any of our objects, for the patient's attributes
    folder: Path

    def __post_init__(self):
        if self.job.lesion_count:
            self.rois = read_rois(self.ours)
            (self.primary_name, self.primary), (self.node_name, self.lymph_node) = list(self.rois.items())[:2]
            self.gtv = joined(self.primary, self.lymph_node)
            self.edit = [("GTVp", grown(self.primary, 4)), ("GTVn", self.lymph_node)]

    def send(self, *files):
        self.node.send(files)
        review_waiting(self.node.store)
        update_dataset(self.node.store)

    def structure_set(self, rois, *arguments, **attributes):
        return write_structure_set(self.folder / generate_uid(), self.ours, rois, *arguments, **attributes)

    def registration(self, matrix=TO_PLANNING_CT, frame=PLANNING_FRAME, **attributes):
        return write_registration(self.folder / generate_uid(), self.ours, frame, matrix, **attributes)

    def answer(self, rois, *arguments, **attributes):
        self.send(self.structure_set(rois, *arguments, **attributes))
        return self.reviews()[-1]

    def reviews(self):
        with self.node.store.read() as session:
            return session.scalars(select(Review).order_by(Review.id)).all()

    def cases(self):
        folder = self.node.settings.feedback.dataset
        return Dataset(folder).cases() if folder.exists() else []

    def trained_ml(self):
        (case,) = self.cases()
        return sitk.GetArrayFromImage(case.labels(case.suv())).sum() * 4**3 / 1000


def millilitres(*rois):
    return area(joined(*rois)) * 3 / 1000


def disc(x, y, radius=8, heights=(30, 33, 36, 39)):
    return {z: shapely.Point(x, y).buffer(radius) for z in heights}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("node")
    keep = partial(keep_planning_object, Settings(data_dir=folder / "data"))
    tables = {"feedback": {"dataset": folder / "approved"}, "outputs": {"union": True, "comparison": True}}
    tables["assembly"] = {"quiet_s": 2}
    with loopback_node(folder, Extensions(Threshold, keep_images, keep), **tables) as running:
        yield running


@pytest.fixture(scope="module")
def job(node, tmp_path_factory):
    return contour(node, write_patient(tmp_path_factory.mktemp("study"), "P1"))


@pytest.fixture
def exam(node, job, tmp_path):
    with node.store.write() as session:
        session.execute(delete(Review))
        session.execute(delete(Registration))
    shutil.rmtree(node.settings.feedback.dataset, ignore_errors=True)
    return Exam(node, job, node.received(job)["rtstruct"], tmp_path)


def another(exam, files):
    job = contour(exam.node, files)
    return Exam(exam.node, job, exam.node.received(job).get("rtstruct", files[0]), exam.folder)


def test_an_approved_edit_is_measured_and_becomes_a_case(exam):
    primary, added = grown(exam.primary, 4), disc(-40, -40)
    review = exam.answer([("gtv_Primary", primary), ("GTV node 2", added), ("Body", disc(0, 0, 90))])
    assert (review.state, review.job_id, review.counted) == ("compared", exam.job.id, True)
    assert review.dice == pytest.approx(polygon_dice(exam.gtv, joined(primary, added)), abs=0.005)
    assert review.volume_change_ml == pytest.approx(
        millilitres(primary, added) - millilitres(exam.gtv), abs=0.5
    )
    assert review.added_path_mm == pytest.approx(
        sum(p.length for p in joined(primary, added).values()), rel=0.03
    )
    assert (review.missed, review.deleted, review.roi_names) == (1, 1, ["gtv_Primary", "GTV node 2"])
    assert exam.trained_ml() == pytest.approx(millilitres(primary, added), rel=0.06)
    (case,) = exam.cases()
    assert case.name == review.case_name
    assert case.labels(case.suv()).EvaluateAtPhysicalPoint((-40, -40, 34), sitk.sitkNearestNeighbor) == 1
    assert case.suv().EvaluateAtPhysicalPoint(PRIMARY[0]) == pytest.approx(12, rel=1e-3)


def test_our_own_object_coming_back_is_an_echo_under_any_uid(exam):
    exam.send(exam.ours)
    exam.answer([("GTV renamed", exam.gtv)], "UNAPPROVED")
    assert [(review.state, review.counted) for review in exam.reviews()] == [("echo", False)] * 2


def test_approved_unchanged_counts_but_is_not_trained_on_even_under_our_uid(exam):
    approved = pydicom.dcmread(exam.ours)
    approved.ApprovalStatus = "APPROVED"
    approved.save_as(exam.folder / "approved")
    exam.send(exam.ours, exam.folder / "approved", exam.folder / "approved")
    _, review = exam.reviews()
    assert (review.dice, review.surface_dice, review.added_path_mm, review.unchanged) == (1, 1, 0, True)
    assert assess_quality(exam.node.store).overall.unchanged == 1
    assert not exam.cases()


def test_redrawing_by_the_planning_system_is_not_an_edit(exam):
    redrawn = {z: polygon.simplify(0.2) for z, polygon in shifted(exam.gtv, 0.4, -0.3).items()}
    review = exam.answer([("GTV", redrawn)])
    assert review.unchanged and review.dice < 1 and not exam.cases()


@pytest.mark.parametrize("copy_name", ["GTV_final", "{name}", "{name} (1)"])
def test_our_untouched_rois_beside_the_planners_copies_are_left_out(exam, copy_name):
    trimmed = grown(exam.primary, -4)
    copies = [(copy_name.format(name=exam.primary_name), trimmed), ("GTVn", exam.lymph_node)]
    review = exam.answer([*exam.rois.items(), *copies])
    assert review.dice == pytest.approx(polygon_dice(exam.gtv, joined(trimmed, exam.lymph_node)), abs=0.005)
    assert exam.trained_ml() == pytest.approx(millilitres(trimmed, exam.lymph_node), rel=0.08)


def test_editing_one_roi_in_place_keeps_the_other_and_ignores_the_stale_union(exam):
    trimmed = grown(exam.primary, -4)
    review = exam.answer((exam.rois | {exam.primary_name: trimmed}).items())
    assert review.dice == pytest.approx(polygon_dice(exam.gtv, joined(trimmed, exam.lymph_node)), abs=0.005)
    assert (review.deleted, len(exam.cases())) == (0, 1)


def test_deleting_one_roi_is_an_edit(exam):
    review = exam.answer((exam.rois | {exam.node_name: {}}).items())
    assert (review.deleted, review.added_path_mm, review.unchanged) == (1, 0, False)
    assert exam.trained_ml() == pytest.approx(millilitres(exam.primary), rel=0.05)


def test_where_an_untouched_roi_may_or_may_not_be_wanted_nothing_is_trained(exam):
    drew_over = exam.answer([*exam.rois.items(), ("GTV", grown(exam.primary, 4))])
    assert (drew_over.deleted, drew_over.roi_names) == (1, ["GTV"])
    only_added = exam.answer([*exam.rois.items(), ("GTVn2", disc(-40, -40))])
    assert (only_added.missed, only_added.deleted) == (1, 0)
    assert "not wanted" in drew_over.note and "accepted" in only_added.note and not exam.cases()


def test_an_edit_that_cuts_into_an_untouched_neighbour_is_not_trained_on(exam):
    spilling = joined(exam.primary, shifted(exam.lymph_node, 9))
    assert "only part" in exam.answer([("GTVp", spilling), (exam.node_name, exam.lymph_node)]).note
    both = [(exam.primary_name, grown(exam.primary, 4)), ("GTV_new", shifted(exam.primary, 12))]
    assert "joined" in exam.answer(both).note and not exam.cases()


def test_margins_and_gtvs_elsewhere_are_not_the_gtv(exam):
    margins = [(name, grown(exam.gtv, 5)) for name in ("GTV+5", "GTV_5mm", "GTV to CTV", "CTV", "GTV_old")]
    review = exam.answer([("GTVp+n", exam.gtv), *margins, ("GTV_lung", disc(0, 0, heights=(-300, -297)))])
    assert (review.roi_names, review.dice) == (["GTVp+n"], pytest.approx(1, abs=0.001))


def test_a_gtv_that_leaves_the_kept_images_is_not_trained_on(exam):
    review = exam.answer([("GTV", disc(30, -20, heights=range(0, 150, 3)))])
    assert "beyond" in review.note and not exam.cases()


@pytest.mark.parametrize("rois", [[("Parotid", disc(0, 0))], [("GTV", {}), ("Tumour", disc(0, 0))]])
def test_a_structure_set_with_no_gtv_does_not_mean_that_ours_was_deleted(exam, rois):
    review = exam.answer(rois)
    assert (review.state, review.dice) == ("skipped", None) and "GTV*" in review.note


@pytest.mark.parametrize("emptied", [True, False])
def test_deleting_all_of_our_rois_counts_against_us(exam, emptied):
    review = exam.answer([*((name, {}) for name in exam.rois), ("Body", disc(0, 0))] if emptied else [])
    assert (review.counted, review.dice, review.deleted, exam.cases()) == (True, 0, 2, [])


def test_a_lesion_renamed_out_of_the_patterns_is_not_learnt_as_background(exam):
    review = exam.answer([exam.edit[0], ("LN_right", exam.lymph_node)], typed_gtv=["GTVp", "LN_right"])
    assert "LN_right" in review.note and not exam.cases()


def test_a_contour_on_a_ct_with_a_gap_is_not_trained_on(exam):
    files = write_patient(exam.folder, "GAP")
    del files[-22:-20]
    with_gap = another(exam, files)
    assert "ct_gap" in with_gap.answer(with_gap.edit).untrainable and not exam.cases()


def test_drafts_count_only_when_asked_and_never_outrank_an_approval(exam):
    draft = exam.answer(exam.edit, "UNAPPROVED")
    assert assess_quality(exam.node.store).overall is None and not exam.cases()
    assert assess_quality(exam.node.store, with_drafts=True).overall.dice == draft.dice
    approved = exam.answer([("GTV", grown(exam.gtv, 2))])
    exam.answer([("GTV", grown(exam.gtv, 8))], "UNAPPROVED")
    assert [review.counted for review in exam.reviews()] == [False, True, False]
    overall = assess_quality(exam.node.store, with_drafts=True).overall
    assert (overall.cases, overall.dice, len(exam.cases())) == (1, approved.dice, 1)


@pytest.mark.parametrize("arrival", [(0, 1), (1, 0)])
def test_the_later_of_two_approvals_stands_whichever_arrives_first(exam, arrival):
    versions = [(grown(exam.gtv, 6), "20270301"), (grown(exam.gtv, 3), "20270302")]
    for gtv, day in (versions[k] for k in arrival):
        exam.answer([("GTV", gtv)], ReviewDate=day, ReviewTime="0900")
    overall = assess_quality(exam.node.store).overall
    assert (overall.cases, overall.dice) == (
        1,
        pytest.approx(polygon_dice(exam.gtv, versions[1][0]), abs=0.005),
    )
    assert exam.trained_ml() == pytest.approx(millilitres(versions[1][0]), rel=0.05)


def test_going_back_to_our_contour_withdraws_the_case(exam):
    exam.answer(exam.edit)
    assert exam.cases()
    exam.answer([("GTV", exam.gtv)])
    assert not exam.cases()


def test_rejecting_an_approved_set_withdraws_it_and_restores_the_one_before(exam):
    exam.answer([("GTV", grown(exam.gtv, 6))])
    second = exam.answer(exam.edit)
    exam.answer(exam.edit, "REJECTED", SOPInstanceUID=second.sop_instance_uid)
    assert [review.counted for review in exam.reviews()] == [True, False, False]
    assert exam.trained_ml() == pytest.approx(millilitres(grown(exam.gtv, 6)), rel=0.05)


@pytest.mark.parametrize("who", [{"PatientID": "P2"}, {"PatientID": ""}, {"PatientName": "Roe^Jane"}])
def test_another_patients_structure_set_is_never_compared(exam, who):
    review = exam.answer(exam.edit, **who)
    assert (review.state, review.dice, review.job_id) == ("unmatched", None, None)
    assert "another patient" in review.note


def test_a_respelt_name_is_the_same_patient(exam):
    assert exam.answer(exam.edit, PatientName="DOE, J.^^").state == "compared"


@pytest.mark.parametrize("registration_first", [True, False])
def test_a_planning_ct_is_matched_through_its_registration(exam, registration_first):
    if registration_first:
        exam.send(exam.registration())
    review = exam.answer(exam.edit, **ON_PLANNING_CT)
    if not registration_first:
        assert (review.state, review.dice, assess_quality(exam.node.store).unmatched) == (
            "unmatched",
            None,
            1,
        )
        exam.send(exam.registration())
    (review,) = exam.reviews()
    theirs = joined(*dict(exam.edit).values())
    assert review.dice == pytest.approx(polygon_dice(exam.gtv, theirs), abs=0.005)
    assert exam.trained_ml() == pytest.approx(millilitres(theirs), rel=0.05)


def test_our_contour_redrawn_on_a_planning_cts_slices_is_unchanged(exam):
    centres = [(TO_PLANNING_CT @ (*centre, 1), radius) for centre, radius, _ in (PRIMARY, NODE)]
    balls = [
        {
            z: shapely.Point(c[:2]).buffer(np.sqrt(r**2 - (z - c[2]) ** 2))
            for z in range(200, 400, 2)
            if abs(z - c[2]) < r
        }
        for c, r in centres
    ]
    exam.send(exam.registration())
    review = exam.answer([("GTV", joined(*balls))], FrameOfReferenceUID=PLANNING_FRAME)
    assert review.unchanged and 0.9 < review.dice < 1 and not exam.cases()


def test_registrations_that_disagree_undo_the_comparison(exam):
    exam.send(exam.registration())
    assert exam.answer(exam.edit, **ON_PLANNING_CT).case_name
    other = TO_PLANNING_CT.copy()
    other[0, 3] += 6
    exam.send(exam.registration(other))
    (review,) = exam.reviews()
    assert (review.state, review.counted, exam.cases()) == ("unmatched", False, [])


def test_a_registration_must_be_rigid_and_the_patients_own(exam):
    exam.send(exam.registration(PatientID="P2"))
    assert "send the rigid" in exam.answer(exam.edit, **ON_PLANNING_CT).note
    exam.send(exam.registration(TO_PLANNING_CT @ np.diag([1.1, 1, 1, 1])))
    assert "not rigid" in exam.reviews()[0].note


def test_a_registration_that_puts_the_gtv_elsewhere_is_not_trained_on(exam):
    wrong = TO_PLANNING_CT.copy()
    wrong[1, 3] += 45
    exam.send(exam.registration(wrong))
    assert "registration may be wrong" in exam.answer(exam.edit, **ON_PLANNING_CT).note and not exam.cases()


def test_a_replan_does_not_replace_the_first_approval(exam):
    replan = generate_uid()
    exam.send(exam.registration(), exam.registration(frame=replan))
    exam.answer(exam.edit, **ON_PLANNING_CT)
    shrunk = [("GTV", grown(exam.primary, -5))]
    assert not exam.answer(shrunk, to_frame=TO_PLANNING_CT, FrameOfReferenceUID=replan).counted
    assert "days apart" in exam.answer(shrunk, **ON_PLANNING_CT, StudyDate="20990101").note


def test_a_structure_set_that_comes_before_its_study_waits_for_it(exam):
    files = write_patient(exam.folder, "EARLY")
    exam.send(write_structure_set(exam.folder / "early", files[0], exam.edit))
    assert exam.reviews()[0].state == "unmatched"
    later = another(exam, files)
    review_waiting(exam.node.store)
    assert exam.reviews()[0].job_id == later.job.id


def test_a_gtv_where_we_found_nothing_is_a_missed_lesion(exam):
    blank = another(exam, write_patient(exam.folder, "BLANK", lesions=()))
    review = blank.answer([("GTV", disc(10, 10))])
    assert (review.dice, review.missed, review.job_id, len(blank.cases())) == (0, 1, blank.job.id, 1)


def test_of_two_results_the_one_that_the_planner_used_is_compared(exam):
    study = SyntheticStudy("TWICE", "Doe^John")
    first = another(exam, write_patient(exam.folder / "a", "", study=study))
    sharper = write_patient(exam.folder / "b", "", lesions=[(PRIMARY[0], 13, 12), NODE], study=study)
    second = another(exam, [file for file in sharper if file.parent.name == "PT"])
    review = first.answer(first.rois.items())
    assert (review.job_id, review.unchanged) == (first.job.id, True)
    both = second.answer([*first.rois.items(), *second.rois.items()])
    assert both.unchanged and sum(review.counted for review in exam.reviews()) == 1 and not exam.cases()


def test_a_recomputed_job_takes_the_approval(exam):
    earlier = another(exam, write_patient(exam.folder, "AGAIN"))
    retry(exam.node.store, earlier.job.id, "test")
    latest = exam.node.wait_for_job(earlier.job.series_uid)
    assert earlier.answer(earlier.edit).job_id == latest.id != earlier.job.id


def test_an_approval_works_after_the_images_are_gone_until_the_crop_goes_too(exam):
    late, store = another(exam, write_patient(exam.folder, "LATE")), exam.node.store
    shutil.rmtree(store.spool.exam_folder(late.job.exam_key))
    assert late.answer(late.edit).case_name
    record = open_kept(store, late.job).folder / "kept.json"
    assert json.loads(record.read_text())["format"] == 1
    for file in (record, *store.spool.root.glob("planning/*")):
        os.utime(file, (0, 0))
    remove_old_kept_images(store)
    remove_old_planning_objects(store)
    assert not list(store.spool.root.glob("planning/*")) and open_kept(store, exam.job)
    assert "no longer kept" in late.answer([("GTV", late.gtv)]).note
    assert assess_quality(store).overall.cases == len(late.cases()) == 1


def test_a_damaged_or_lost_structure_set_is_listed_and_holds_nothing_up(exam):
    exam.node.send([exam.structure_set(exam.edit)])
    stored_file(exam.node.store, exam.reviews()[0]).unlink()
    damaged = pydicom.dcmread(exam.structure_set(exam.edit))
    damaged.ROIContourSequence[0].ContourSequence[0].ContourData.pop()
    damaged.save_as(exam.folder / "damaged")
    exam.send(exam.folder / "damaged", exam.structure_set(exam.edit))
    assert [review.state for review in exam.reviews()] == ["skipped", "skipped", "compared"]


def test_a_case_that_cannot_be_written_is_added_later(exam):
    exam.node.settings.feedback.dataset.touch()
    with pytest.raises(OSError):
        exam.answer(exam.edit)
    exam.node.settings.feedback.dataset.unlink()
    update_dataset(exam.node.store)
    assert len(exam.cases()) == 1


def test_nothing_is_collected_unless_the_site_has_switched_it_on(exam, monkeypatch):
    folder = exam.node.settings.feedback.dataset
    off = exam.node.settings.model_copy(update={"feedback": Settings(data_dir=".").feedback})
    with monkeypatch.context() as patch:
        patch.setattr(exam.node.store, "settings", off)
        assert exam.answer(exam.edit).counted
    update_dataset(exam.node.store)
    assert not folder.exists()
