"""The eight losses of Shiri et al. Each takes logits (batch, class, z, y, x) and labels (batch, 1, z, y, x).

Overlap is summed over the whole batch, because a single patch often holds no tumour.
"""

from collections.abc import Callable
from functools import partial

import torch
from monai import losses
from torch.nn import functional

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_SENSITIVITY_WEIGHT = 0.05
_FOREGROUND = {"include_background": False, "to_onehot_y": True, "softmax": True, "batch": True}


def _cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits, labels[:, 0])


def _sensitivity_specificity(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Brosch et al., MICCAI 2015: the squared error inside and outside each tumour class, weighed apart."""
    truth = torch.zeros_like(logits).scatter_(1, labels, 1)[:, 1:]
    errors = (logits.softmax(1)[:, 1:] - truth) ** 2
    voxels = (0, 2, 3, 4)
    inside, outside = ((errors * part).sum(voxels) / (part.sum(voxels) + 1e-5) for part in (truth, 1 - truth))
    return (_SENSITIVITY_WEIGHT * inside + (1 - _SENSITIVITY_WEIGHT) * outside).mean()


def _wasserstein(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Fidon et al., BrainLes 2017. Mixing up two kinds of tumour costs half as much as missing one."""
    distances = torch.full((logits.shape[1],) * 2, 0.5, device=logits.device)
    distances[0] = distances[:, 0] = 1
    loss = losses.GeneralizedWassersteinDiceLoss(distances.fill_diagonal_(0))
    return loss(logits.transpose(0, 1)[None], labels[None])


_dice = partial(losses.DiceLoss, **_FOREGROUND)

LOSSES: dict[str, Loss] = {
    "dice": _dice(squared_pred=True),
    "dice_ns": _dice(),
    "dice_ce": losses.DiceCELoss(**_FOREGROUND),
    "ce": _cross_entropy,
    "gdice": losses.GeneralizedDiceLoss(to_onehot_y=True, softmax=True, batch=True),
    "sens_spec": _sensitivity_specificity,
    "tversky": losses.TverskyLoss(alpha=0.3, beta=0.7, **_FOREGROUND),
    "wasserstein": _wasserstein,
}
