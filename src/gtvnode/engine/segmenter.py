"""A loaded model: a PET in SUV goes in, measured and flagged lesions come out."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch

from gtvnode.engine import doubts
from gtvnode.engine.ensemble import load_members
from gtvnode.engine.findings import Candidate, Findings, Region
from gtvnode.engine.laterality import side_of
from gtvnode.engine.lesions import as_point, describe_lesions, voxel_centres_mm
from gtvnode.engine.locator import Locator
from gtvnode.engine.model_card import NnunetPreprocessing, Preprocessing, read_card
from gtvnode.engine.networks import for_inference
from gtvnode.engine.nnunet_prediction import predict_as_nnunet
from gtvnode.engine.outline import Probabilities, number_foci, split
from gtvnode.engine.precision import Precision
from gtvnode.engine.prediction import predict
from gtvnode.engine.preprocessing import prepare
from gtvnode.engine.region import Location
from gtvnode.engine.volumes import (
    box_around,
    box_inside,
    copy_array,
    crop,
    embedded,
    extent_mm,
    resample_like,
    to_array,
    upright_grid,
    with_geometry,
)
from gtvnode.errors import RefusedInput

_TUMOUR_CLASSES = ("tumour", "primary", "node")
_MOST_CANDIDATES = 10


class Segmenter:
    def __init__(self, folder: Path, precision: Precision | None = None) -> None:
        self.card = read_card(folder)
        self.identity = self.card.identity
        self.needs_ct = self.card.preprocessing.ct
        self._precision = precision or Precision.fastest()
        self.device_description = str(self._precision)
        self._networks = [
            for_inference(network, self._precision) for network in load_members(folder, self.card)
        ]

    @cached_property
    def locator(self) -> Locator:
        return Locator(self._precision)

    def warm_up(self) -> None:
        """Builds the kernels now, so that the first patient does not wait for them."""
        settings = self.card.preprocessing
        if settings.head_and_neck and isinstance(settings, Preprocessing):
            blank = sitk.Cast(upright_grid((0, 0, 0), 10, (40, 40, 40)), sitk.sitkFloat32)
            self.locator.outputs(blank)
            self._predict(blank, blank if self.needs_ct else None, Location(np.full(3, 200), blank, ()), None)

    def _predict(
        self, suv: sitk.Image, ct: sitk.Image | None, location: Location | None, cube_mm: np.ndarray | None
    ) -> Probabilities:
        limits = np.array([extent_mm(suv), *([location.box_mm] if location else [])])
        limits = limits if cube_mm is None else np.array([*limits, cube_mm])
        assessed = np.array([limits[:, 0].max(axis=0), limits[:, 1].min(axis=0)])
        box = box_around(suv, *assessed)
        if (assessed[0] >= assessed[1]).any():
            raise RefusedInput("the part to outline lies outside the head and neck")
        part = crop(suv, box)

        settings, classes = self.card.preprocessing, np.array(self.card.classes)
        is_tumour = torch.from_numpy(np.isin(classes, _TUMOUR_CLASSES))
        if isinstance(settings, NnunetPreprocessing):
            grid, opinions, decided = predict_as_nnunet(self._networks, self._precision, settings, part, ct)
            traits, own_mask = {}, is_tumour[decided]
        else:
            prepared = prepare(suv, ct, location, settings.spacing_mm)
            within = () if cube_mm is None else box_inside(prepared.grid, *cube_mm)
            grid = crop(prepared.grid, within) if within else prepared.grid
            volumes, traits, own_mask = torch.from_numpy(prepared.volumes), prepared.traits, None
            opinions = predict(
                self._networks, self._precision, settings, volumes, traits["tissue_suv"], within
            )

        def on_pet(values: torch.Tensor) -> np.ndarray:
            return copy_array(resample_like(with_geometry(values.float().cpu().numpy(), grid), part))

        tumour = opinions[:, is_tumour].sum(1)
        in_favour = (tumour > 0.5).float().mean(0)
        return Probabilities(
            part,
            box,
            on_pet(tumour.mean(0)),
            on_pet(opinions[:, classes == "node"].sum(1).mean(0)) if "node" in classes else None,
            on_pet(torch.minimum(in_favour, 1 - in_favour)),
            assessed,
            location,
            traits,
            None if own_mask is None else on_pet(own_mask) > 0.5,
        )

    def probabilities(
        self, suv: sitk.Image, ct: sitk.Image | None = None, cube_mm: np.ndarray | None = None
    ) -> Probabilities:
        """`cube_mm`, a lower and upper corner, hides the rest of the scan from the network."""
        if self.needs_ct and ct is None:
            raise RefusedInput(f"the model {self.card.name} needs a CT in the PET's frame of reference")
        location = self.locator.locate(suv) if self.card.preprocessing.head_and_neck else None
        return self._predict(suv, ct if self.needs_ct else None, location, cube_mm)

    def find(
        self, suv: sitk.Image, ct: sitk.Image | None = None, cube_mm: np.ndarray | None = None
    ) -> Findings:
        found = self.probabilities(suv, ct, cube_mm)
        foci, doubtful = split(found)
        numbers = number_foci(foci, found.tumour.shape)
        label_image = embedded(numbers, found.box, suv)
        anchor = found.location.anchor_mm if found.location else None

        lesions = []
        for focus, lesion in zip(foci, describe_lesions(suv, label_image, anchor), strict=True):
            flags = (
                *doubts.lesion_flags(found, focus, lesion, numbers > 0),
                *doubts.edge_flags(found, voxel_centres_mm(found.suv, focus.box, focus.inside)),
            )
            lesions.append(replace(lesion, kind=focus.kind, confidence=focus.confidence, flags=flags))
        candidates = []
        for focus in doubtful[:_MOST_CANDIDATES]:
            points = voxel_centres_mm(found.suv, focus.box, focus.inside)
            suv_max = float(to_array(found.suv)[focus.box][focus.inside].max())
            side = side_of(suv, points, anchor)
            candidates.append(Candidate(as_point(points.mean(axis=0)), side, suv_max, focus.confidence))
        return Findings(
            label_image,
            tuple(lesions),
            tuple(doubts.case_flags(found, lesions, candidates, self.card.familiar)),
            tuple(candidates),
            self.identity,
            Region(*map(as_point, found.assessed_mm)),
            with_geometry(found.tumour, found.suv),
        )
