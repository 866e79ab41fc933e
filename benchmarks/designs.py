"""Trains rival designs of the default model for a short while each, and scores them on the same cases.

    python benchmarks/designs.py TRAINING_SET TEST_SET --out DIR [--designs NAME...]

Every design sees as many voxels in training. A run resumes, and finished designs are only scored.
"""

import argparse
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from scipy import ndimage

from gtvnode.engine import ensemble, prediction, segmenter
from gtvnode.engine.networks.slim_unet import SlimUNet
from gtvnode.engine.outline import CONNECTED
from gtvnode.engine.tissue import tissue_suv
from gtvnode.engine.volumes import to_array
from gtvnode.storage.datasets import Dataset
from gtvnode.trainer.evaluation.methods import model_method
from gtvnode.trainer.evaluation.protocols import Protocol
from gtvnode.trainer.evaluation.scoring import score_cases
from gtvnode.trainer.evaluation.statistics import summarise
from gtvnode.trainer.planning import Request
from gtvnode.trainer.processes import joined
from gtvnode.trainer.progress import Progress
from gtvnode.trainer.recipes import RECIPES
from gtvnode.trainer.training import train

MIRROR, PLACE, ABSOLUTE = [2], [3, 4, 5], [6]  # input channels
EDGE_SHARE = 0.2  # of the way from the tissue's uptake to the lesion's maximum


class Blinkered(SlimUNet):
    def __init__(self, hidden, *arguments, **options):
        super().__init__(*arguments, **options)
        self.hidden = torch.tensor(hidden)

    def forward(self, x):
        return super().forward(
            x.index_fill(1, self.hidden, 0).contiguous(memory_format=torch.channels_last_3d)
        )


@dataclass(frozen=True)
class Design:
    model: str  # designs that differ only after training share one
    request: dict = field(default_factory=dict)
    network: object = SlimUNet
    detection: bool = False
    mirror: bool = True
    adaptive_edge: bool = False
    partner: str | None = None  # the design whose model joins this one's in an ensemble


DESIGNS = {
    "slim": Design("slim"),
    "no-flip": Design("slim", mirror=False),
    "adaptive-edge": Design("slim", adaptive_edge=True),
    "wide-context": Design(
        "wide", {"patch": 48, "batch": 2}, partial(SlimUNet, filters=(32, 64, 128, 192, 192))
    ),
    "no-symmetry": Design("no-symmetry", network=partial(Blinkered, MIRROR)),
    "no-anchor": Design("no-anchor", network=partial(Blinkered, PLACE)),
    "no-absolute": Design("no-absolute", network=partial(Blinkered, ABSOLUTE)),
    "second-seed": Design("second-seed", {"seed": 1}),
    "ensemble": Design("second-seed", {"seed": 1}, partner="slim"),
    "detection": Design("detection", detection=True),
    "detection-second-seed": Design("detection-second-seed", {"seed": 1}, detection=True),
    "nnunet": Design("nnunet", {"network": "nnunet"}),
}


def with_adaptive_edge(method):
    """The network only detects: each lesion is drawn again, near its outline, at a share of its contrast."""

    def outline(scene):
        drawn, suv = method(scene), to_array(scene.suv)[scene.box]
        numbers, count = ndimage.label(drawn.mask, CONNECTED)
        if not count:
            return drawn
        tissue, peaks = tissue_suv(suv), ndimage.maximum(suv, numbers, range(1, count + 1))
        levels = np.append(np.inf, tissue + EDGE_SHARE * (np.array(peaks) - tissue))
        return replace(drawn, mask=suv > levels[ndimage.maximum_filter(numbers, 3)])

    return outline


def trial(name, options):
    design, folder = DESIGNS[name], options.out / DESIGNS[name].model
    with ExitStack() as stack:
        stack.enter_context(patch.dict(ensemble._BUILDERS, slim=design.network))
        stack.enter_context(
            patch.object(segmenter, "predict", partial(prediction.predict, mirror=design.mirror))
        )
        if not design.detection:
            plain = replace(RECIPES["head_neck"], detection=False, background_logit=4.0)
            stack.enter_context(patch.dict(RECIPES, head_neck=plain))
        voxels = design.request.get("patch", 32) ** 3 * design.request.get("batch", 6)
        steps = round(options.steps * 32**3 * 6 / voxels)
        if not (folder / "model.json").exists():
            train(
                Request(options.training, steps, **design.request),
                folder,
                stack.enter_context(joined()),
                Progress(),
            )
        model = segmenter.Segmenter(folder)
        if design.partner:
            model._networks += segmenter.Segmenter(options.out / design.partner)._networks
        method = with_adaptive_edge(model_method(model)) if design.adaptive_edge else model_method(model)
        test = Dataset(options.test)
        return summarise(
            score_cases(test, test.cases(), {name: method}, [Protocol.AUTOMATIC], Progress(), False)
        )[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("training", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args()
    print("| Design | Dice | Lesions over 1 ml found | False lesions a scan |", "|---" * 4 + "|", sep="\n")
    for name in options.designs:
        summary = trial(name, options)
        found, false = summary.notable_lesions_found, summary.false_lesions_per_scan
        print(f"| {name} | {summary.dice:.2f} | {found} | {false:.2f} |", flush=True)


if __name__ == "__main__":
    main()
