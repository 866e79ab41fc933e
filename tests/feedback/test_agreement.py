import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gtvnode.feedback.agreement import added_path_mm, measure_agreement

SPACING_MM = (3.0, 1.0, 1.0)
Z, Y, X = np.ogrid[:12, :90, :90]


def box(x, y=(20, 50), z=(2, 8)):
    return (x[0] <= X) & (x[1] > X) & (y[0] <= Y) & (y[1] > Y) & (z[0] <= Z) & (z[1] > Z)


def cylinder(radius, x=45, slices=(2, 8)):
    return ((X - x) ** 2 + (Y - 45) ** 2 <= radius**2) & (slices[0] <= Z) & (slices[1] > Z)


def test_a_box_that_is_extended_on_one_side():
    found = measure_agreement(box((10, 40)), box((10, 50)), SPACING_MM)
    assert found.dice == pytest.approx(2 * 30 / (30 + 40))
    assert (found.automatic_ml, found.planner_ml) == pytest.approx((30 * 30 * 18 / 1000, 40 * 30 * 18 / 1000))
    # On six slices: the new side of 30 mm, and two stretches of 10 mm less the 1.5 mm that count as ours.
    assert found.added_path_mm == pytest.approx(6 * (30 + 2 * 8.5), rel=0.03)
    assert (found.missed, found.deleted, found.unchanged) == (0, 0, False)


@pytest.mark.parametrize("radius", [8, 15, 30])
def test_a_new_circle_adds_its_circumference(radius):
    added = added_path_mm(cylinder(radius - 4), cylinder(radius), SPACING_MM)
    assert added == pytest.approx(6 * 2 * np.pi * radius, rel=0.03)


def test_deleting_adds_no_path_and_a_new_slice_adds_all_of_its_own():
    assert added_path_mm(cylinder(15), cylinder(15, slices=(2, 5)), SPACING_MM) == 0
    one_more = added_path_mm(cylinder(15), cylinder(15, slices=(2, 9)), SPACING_MM)
    assert one_more == pytest.approx(2 * np.pi * 15, rel=0.03)


def test_surface_dice_is_the_share_of_both_surfaces_within_3_mm():
    ours, theirs = box((10, 30)), box((10, 30)) | box((60, 80))
    assert measure_agreement(ours, theirs, SPACING_MM).surface_dice == pytest.approx(2 / 3)
    assert measure_agreement(ours, box((13, 33)), SPACING_MM).surface_dice == 1
    assert measure_agreement(ours, box((14, 34)), SPACING_MM).surface_dice < 1


def test_missed_and_deleted_lesions_leave_specks_out():
    kept, speck = box((5, 20)), box((85, 87), (80, 82), (3, 4))
    found = measure_agreement(kept | box((30, 40)), kept | box((50, 60)) | box((70, 80)) | speck, SPACING_MM)
    assert (found.missed, found.deleted) == (2, 1)


def test_nothing_found_misses_everything():
    found = measure_agreement(box((0, 0)), cylinder(10), SPACING_MM)
    assert (found.dice, found.surface_dice, found.missed, found.unchanged) == (0, 0, 1, False)


@pytest.mark.parametrize(
    ("theirs", "unchanged"),
    [
        (cylinder(20), True),
        (cylinder(20.4, x=45.5), True),  # redrawn on other pixels
        (cylinder(22), False),
        (cylinder(20) | box((60, 70), (43, 47), (4, 5)), False),  # one stroke, of under 1% of the volume
        (cylinder(20) | box((80, 84), (80, 84), (4, 6)), False),
    ],
)
def test_unchanged_allows_only_for_redrawing(theirs, unchanged):
    assert measure_agreement(cylinder(20), theirs, SPACING_MM).unchanged == unchanged


@given(st.integers(3, 20), st.integers(3, 20), st.integers(25, 65))
def test_swapping_the_two_swaps_missed_with_deleted(one_radius, other_radius, x):
    one, other = cylinder(one_radius), cylinder(other_radius, x)
    forth, back = measure_agreement(one, other, SPACING_MM), measure_agreement(other, one, SPACING_MM)
    assert (forth.dice, forth.surface_dice, forth.unchanged) == (back.dice, back.surface_dice, back.unchanged)
    assert (forth.missed, forth.automatic_ml) == (back.deleted, back.planner_ml)
