"""Every reason to doubt a result. docs/flags.md explains each code."""

from dataclasses import dataclass
from enum import StrEnum, auto


class FlagCode(StrEnum):
    # The images
    CT_GAP = auto()
    NO_CT = auto()
    CT_PARTIAL = auto()
    PET_SHORT = auto()
    PET_RESAMPLED = auto()

    # The SUV
    DECAY_REFERENCE = auto()
    INJECTION_TIME = auto()
    UPTAKE_TIME = auto()
    BODY_SIZE = auto()
    SUV_IMPLAUSIBLE = auto()
    SLICE_JUMP = auto()

    # A given mask
    MASK_OVERLAP = auto()
    MASK_CLIPPED = auto()

    # The region
    REGION_PARTIAL = auto()
    REGION_UNCERTAIN = auto()

    # The model's answer
    NO_LESION = auto()
    UNFAMILIAR_INPUT = auto()
    CANDIDATES = auto()
    LOW_CONFIDENCE = auto()
    LOW_UPTAKE = auto()
    COLD_PART = auto()
    HOT_BACKGROUND = auto()
    IRREGULAR_SHAPE = auto()
    DISAGREEMENT = auto()
    TOUCHES_BRAIN = auto()
    TOUCHES_EDGE = auto()


@dataclass(frozen=True)
class Flag:
    code: FlagCode
    message: str


NO_LESION = Flag(FlagCode.NO_LESION, "No lesion was outlined. That does not rule out a tumour.")
