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
from gtvnode.engine.networks.stacked import Stacked
from gtvnode.engine.nnunet_prediction import predict_as_nnunet
from gtvnode.engine.outline import EDGE, Probabilities, number_foci, split
from gtvnode.engine.precision import Precision
from gtvnode.engine.prediction import predict
from gtvnode.engine.preprocessing import prepare
from gtvnode.engine.region import Location
from gtvnode.engine.resampling import resample
from gtvnode.engine.volumes import (
    box_around,
    box_inside,
    crop,
    embedded,
    extent_mm,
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
        # One member keeps a CPU busy. The other networks' norms do not run in 16 bits under `vmap`.
        is_stackable = self.card.members > 1 and self.card.architecture.network == "slim"
        if is_stackable and self._precision.device.type == "cuda":
            self._networks = [Stacked(self._networks)]

    @cached_property
    def locator(self) -> Locator:
        """In 32 bits: rounding would shift the region, and with it every voxel that the model sees."""
        return Locator(replace(self._precision, dtype=torch.float32))

    def warm_up(self) -> None:
        """Builds the kernels now, so that the first patient does not wait for them."""
        settings = self.card.preprocessing
        if settings.head_and_neck and isinstance(settings, Preprocessing):
            blank = sitk.Cast(upright_grid((0, 0, 0), 10, (40, 40, 40)), sitk.sitkFloat32)
            self.locator.outputs(blank, blank)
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
        is_tumour = np.isin(classes, _TUMOUR_CLASSES)
        if isinstance(settings, NnunetPreprocessing):
            grid, opinions, decided = predict_as_nnunet(self._networks, self._precision, settings, part, ct)
            traits, own_mask = {}, torch.from_numpy(is_tumour)[decided]
        else:
            prepared = prepare(suv, ct, location, settings.spacing_mm, self._precision.device)
            within = () if cube_mm is None else box_inside(prepared.grid, *cube_mm)
            grid = crop(prepared.grid, within) if within else prepared.grid
            traits, own_mask = prepared.traits, None
            opinions = predict(
                self._networks, self._precision, settings, prepared.volumes, traits["tissue_suv"], within
            )

        shares = torch.from_numpy(np.stack([is_tumour, classes == "node"])).to(opinions)
        tumour, node = (shares @ opinions.flatten(2)).unflatten(-1, opinions.shape[2:]).unbind(1)
        in_favour = (tumour > EDGE).float().mean(0)
        maps = [tumour.mean(0), node.mean(0), torch.minimum(in_favour, 1 - in_favour)]
        maps += [] if own_mask is None else [own_mask.to(opinions)]
        tumour_on_pet, node_on_pet, dissent, *mask = resample(torch.stack(maps), grid, part).cpu().numpy()
        return Probabilities(
            part,
            box,
            tumour_on_pet,
            node_on_pet if "node" in classes else None,
            dissent,
            assessed,
            location,
            traits,
            mask[0] > 0.5 if mask else None,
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
            tuple(doubts.case_flags(found, numbers > 0, lesions, candidates, self.card.familiar)),
            tuple(candidates),
            self.identity,
            Region(*map(as_point, found.assessed_mm)),
            with_geometry(found.tumour, found.suv),
        )
