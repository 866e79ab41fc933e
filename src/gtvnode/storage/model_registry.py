"""Which models a node has, and which one it serves."""

from pathlib import Path

SHIPPED = Path(__file__).parents[1] / "weights" / "default"


class ModelRegistry:
    def __init__(self, data_dir: Path) -> None:
        self.folder = data_dir / "models"

    def active(self) -> Path:
        return SHIPPED


def find_model(name_or_folder: str | None, data_dir: Path | None) -> Path:
    return Path(name_or_folder) if name_or_folder else SHIPPED
