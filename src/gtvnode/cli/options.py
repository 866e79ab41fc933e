"""Options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from gtvnode.storage.store import Store

DEFAULT_CONFIG = Path("/etc/gtvnode/gtvnode.toml")

ConfigFile = Annotated[
    Path, typer.Option("--config", envvar="GTVNODE_CONFIG", metavar="FILE", help="The node's configuration.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def open_store(config: Path) -> "Store":
    from gtvnode.config.settings import load_settings
    from gtvnode.storage.store import Store

    return Store(load_settings(config))
