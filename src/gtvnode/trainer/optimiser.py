"""The one way every network here is optimised: AdamW, a short warm-up, then a cosine to zero."""

import math
from typing import Any

import torch

from gtvnode.engine.precision import Precision

_WEIGHT_DECAY = 0.02
_WARM_UP_SHARE = 0.03
_LARGEST_GRADIENT = 2.0


class Optimiser:
    def __init__(self, network: torch.nn.Module, precision: Precision, rate: float, steps: int) -> None:
        self._parameters = list(network.parameters())
        self._adam = torch.optim.AdamW(self._parameters, rate, weight_decay=_WEIGHT_DECAY, fused=True)
        # Unlike bfloat16, float16 has too little range for small gradients.
        self._scaler = torch.GradScaler(precision.device.type, enabled=precision.dtype == torch.float16)
        self._rate, self._steps = rate, steps

    def step(self, loss: torch.Tensor, number: int) -> None:
        warmth = min((number + 1) / (_WARM_UP_SHARE * self._steps), 1)
        self._adam.param_groups[0]["lr"] = (
            self._rate * warmth * math.cos(math.pi / 2 * number / self._steps) ** 2
        )
        self._scaler.scale(loss).backward()
        self._scaler.unscale_(self._adam)
        torch.nn.utils.clip_grad_norm_(self._parameters, _LARGEST_GRADIENT)
        self._scaler.step(self._adam)
        self._scaler.update()
        self._adam.zero_grad()

    def state(self) -> dict[str, Any]:
        return {"adam": self._adam.state_dict(), "scaler": self._scaler.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state["adam"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
