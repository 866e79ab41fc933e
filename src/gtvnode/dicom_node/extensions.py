"""Where other parts of gtvnode plug into a node."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gtvnode.dicom_files.header import Header

if TYPE_CHECKING:
    from gtvnode.pipeline import Result


def load_segmenter(folder: Path) -> Any:
    from gtvnode.engine.segmenter import Segmenter  # torch belongs to the engine's process alone

    return Segmenter(folder)


@dataclass(frozen=True)
class Extensions:
    """The first two run in the engine's process, so they must be picklable."""

    make_segmenter: Callable[[Path], Any] = load_segmenter
    # Gets the result and its folder once the report is written. An interrupted job calls it again.
    after_result: Callable[["Result", Path], None] | None = None
    # Gets each RTSTRUCT or registration and its source, before the acknowledgement. The file is temporary.
    keep_planning_object: Callable[[Header, str], None] | None = None
