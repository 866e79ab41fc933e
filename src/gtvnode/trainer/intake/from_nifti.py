"""Pairs NIfTI images with their masks by name: plain pairs, nnU-Net's layout and HECKTOR's."""

import re
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from gtvnode.engine.volumes import read_image, resample_like, same_grid, to_array, voxel_ml
from gtvnode.errors import RefusedInput
from gtvnode.trainer.intake.offers import Offer, Scan

_ENDING = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
# The first role whose word is in a file's name, or else in its folder's, is the file's.
_ROLES = {
    "mask": r"masks?|labels?(tr|ts)?|seg|segmentations?|gtvt?",
    "ct": r"ct",
    "pet": r"pt|pet|suv|images?(tr|ts)?",
}
_WORDS = {
    role: re.compile(rf"(^|[-_. ]+)({words})(?=$|[-_. ])", re.IGNORECASE) for role, words in _ROLES.items()
}
_NNUNET_CHANNELS = {"_0000": "_pet", "_0001": "_ct"}
_HECKTOR_NAME = re.compile(r"([A-Z]{3,4})-\d{3}(?=__PT\.)|([A-Z]{4})\d{3}(?=_pt\.)")
_LEAST_KEPT_VOLUME = 0.7


def is_nifti(path: Path) -> bool:
    return bool(_ENDING.search(path.name)) and not path.name.startswith(".")


def _role_and_case(path: Path, root: Path) -> tuple[str | None, tuple[str, ...]]:
    stem = _ENDING.sub("", path.name)
    if path.parent.name in ("imagesTr", "imagesTs") and stem[-5:] in _NNUNET_CHANNELS:
        stem = stem[:-5] + _NNUNET_CHANNELS[stem[-5:]]
    parts = [root.resolve().name, *path.relative_to(root).parent.parts, stem]
    roles = [role for part in (stem, *parts[1:-1][-1:]) for role, word in _WORDS.items() if word.search(part)]
    for word in _WORDS.values():
        parts = [word.sub("", part).strip("-_. ") for part in parts]
    return roles[0] if roles else None, tuple(dict.fromkeys(filter(None, parts)))


def _load(files: dict[str | None, list[Path]], with_ct: bool) -> Scan:
    # A file that names no role is whichever half of the pair is lacking.
    unnamed = files.get(None, [])
    pets, masks, cts = files.get("pet") or unnamed, files.get("mask") or unnamed, files.get("ct", [])
    if len(pets) != 1 or len(masks) != 1 or pets == masks or len(cts) > 1:
        raise RefusedInput("the file names do not give one PET and one mask: name them ID_pet and ID_mask")
    suv, stored = read_image(pets[0], sitk.sitkFloat32), read_image(masks[0])
    values = to_array(stored)
    if values.min() < 0 or values.max() > 255 or (values.dtype.kind == "f" and (values % 1).any()):
        raise RefusedInput(f"{masks[0].name} is not a mask: its values are not whole numbers from 0 to 255")
    labels = sitk.Cast(stored, sitk.sitkUInt8)
    if not same_grid(labels, suv):  # as in HECKTOR, whose masks lie on the CT's grid
        labels = resample_like(labels, suv, sitk.sitkLabelLinear)
        kept_ml = np.count_nonzero(to_array(labels)) * voxel_ml(labels)
        if kept_ml < _LEAST_KEPT_VOLUME * np.count_nonzero(values) * voxel_ml(stored):
            raise RefusedInput("the mask does not lie within the PET")
    return Scan(suv, labels, read_image(cts[0], sitk.sitkFloat32) if with_ct and cts else None)


def nifti_pair(image: Path, mask: Path) -> Offer:
    name = _role_and_case(image, image.parent)[1][-1]
    return Offer(str(image), name, partial(_load, {"pet": [image], "mask": [mask]}))


def nifti_offers(root: Path, paths: list[Path]) -> list[Offer]:
    cases: dict[tuple[str, ...], dict[str | None, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        role, case = _role_and_case(path, root)
        cases[case][role].append(path)
    offers = []
    for case, files in cases.items():
        first = (files.get("pet") or next(iter(files.values())))[0]
        hecktor = _HECKTOR_NAME.match(first.name)
        centre = (hecktor[1] or hecktor[2]) if hecktor else ""
        name = case[-1] if case else first.name
        offers.append(
            Offer(str(first), name, partial(_load, dict(files)), centre, bool(hecktor and hecktor[1]))
        )
    return offers
