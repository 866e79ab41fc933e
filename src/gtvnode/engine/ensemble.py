"""The networks of one model, to and from its weights file."""

from pathlib import Path

import safetensors.torch
import torch

from gtvnode.engine.model_card import Architecture, ModelCard, read_weights
from gtvnode.engine.networks import NETWORKS, load_weights
from gtvnode.errors import RefusedInput

Weights = dict[str, torch.Tensor]


def build_network(architecture: Architecture, classes: int) -> torch.nn.Module:
    if architecture.network not in NETWORKS:
        raise RefusedInput(f"there is no network {architecture.network!r}; choose from {', '.join(NETWORKS)}")
    return NETWORKS[architecture.network](architecture.channels, classes, **architecture.options)


def pack_members(members: list[Weights]) -> bytes:
    return safetensors.torch.save(
        {
            f"{index}/{name}": tensor
            for index, weights in enumerate(members)
            for name, tensor in weights.items()
        }
    )


def load_members(folder: Path, card: ModelCard) -> list[torch.nn.Module]:
    members: list[Weights] = [{} for _ in range(card.members)]
    for key, tensor in safetensors.torch.load(read_weights(folder, card)).items():
        index, name = key.split("/")
        members[int(index)][name] = tensor
    return [load_weights(build_network(card.architecture, len(card.classes)), weights) for weights in members]
