import gzip
import json
import shutil
from collections import Counter

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from training_cases import ball_dataset, hot_ball

from gtvnode.engine.volumes import copy_array, same_grid
from gtvnode.errors import RefusedInput
from gtvnode.storage.datasets import Dataset, Split
from gtvnode.storage.spreadsheet import cell


def test_a_case_reads_back_as_it_was_added_and_holds_no_identity(tmp_path):
    suv, mask, ct = hot_ball(1)
    suv.SetMetaData("descrip", "Jane Doe")
    suv.SetMetaData("ITK_FileNotes", "Jane Doe")
    Dataset.open_or_create(tmp_path, ct=True).add(suv, mask, ct, patient_id="MRN-77123", centre="North")
    (case,) = Dataset(tmp_path).cases()
    assert (case.name, case.split, case.centre) == ("case_00001", Split.TRAIN, "North")
    for stored, given_image in ((case.suv(), suv), (case.labels(suv), mask), (case.ct(), ct)):
        assert same_grid(stored, given_image)
        np.testing.assert_array_equal(copy_array(stored), copy_array(given_image))
    for path in (path for path in tmp_path.rglob("*") if path.is_file()):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        assert b"77123" not in content and b"Doe" not in content


@given(st.lists(st.integers(0, 5), min_size=2, max_size=12))
def test_a_patient_is_never_in_two_splits(tmp_path_factory, patients):
    folder, splits = tmp_path_factory.mktemp("dataset"), {}
    for seed, patient in enumerate(patients):
        spelling = f" ab{patient}" if seed % 2 else f"AB{patient}"
        case = Dataset.open_or_create(folder).add(*hot_ball(seed, size=(6, 6, 6)), patient_id=spelling)
        assert splits.setdefault(patient, case.split) == case.split


def test_splits_follow_their_shares_and_cannot_be_overruled_for_a_known_patient(tmp_path):
    dataset = ball_dataset(tmp_path, cases=20)
    assert Counter(case.split for case in dataset.cases()) == {"train": 14, "validation": 2, "test": 4}
    with pytest.raises(RefusedInput, match="already in the train split"):
        dataset.add(*hot_ball(99), patient_id="patient 0", split=Split.TEST)


def test_an_image_is_stored_once_and_a_removed_name_is_not_reused(tmp_path):
    dataset = ball_dataset(tmp_path, cases=2)
    suv, other_mask = hot_ball(1)[0], hot_ball(5)[1]
    with pytest.raises(RefusedInput, match="already there as case_00002"):
        dataset.add(suv, other_mask)
    replaced = dataset.add(suv, other_mask, replace=True)
    assert replaced.name == "case_00002"
    np.testing.assert_array_equal(copy_array(replaced.labels(suv)), copy_array(other_mask))
    dataset.remove("case_00002")
    assert not list(tmp_path.rglob("case_00002*"))
    assert dataset.add(suv, other_mask).name == "case_00003"
    assert json.loads((tmp_path / "dataset.json").read_text())["numTraining"] == 2


def test_a_folder_made_for_nnunet_is_read_with_its_own_channel_order(tmp_path):
    ball_dataset(tmp_path, cases=4, ct=True)
    shutil.rmtree(tmp_path / "cases")
    description = {"channel_names": {"0": "CT", "1": "SUV"}, "labels": {"background": 0, "lesion": 1}}
    (tmp_path / "dataset.json").write_text(json.dumps(description | {"file_ending": ".nii.gz"}))
    cases = Dataset(tmp_path).cases()
    assert [case.split for case in cases] == ["train", "test", "train", "train"]
    assert cases[0].suv_path.name == "case_00001_0001.nii.gz"


def test_misfits_are_refused(tmp_path):
    suv, mask, _ = hot_ball(0)
    with pytest.raises(RefusedInput, match="grid"):
        Dataset.open_or_create(tmp_path / "a").add(suv, sitk.Flip(mask, [True, False, False]))
    with pytest.raises(RefusedInput, match="simulated and real"):
        Dataset.open_or_create(tmp_path / "a", simulated=True)
    with pytest.raises(RefusedInput, match="no CT"):
        Dataset.open_or_create(tmp_path / "b", ct=True).add(suv, mask)


def test_text_never_becomes_a_spreadsheet_formula():
    assert [cell(value) for value in ("=1+1", " @x", "-2", -2, "North")] == [
        "'=1+1",
        "' @x",
        "'-2",
        -2,
        "North",
    ]
