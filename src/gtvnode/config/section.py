"""The base of every table in the configuration file."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """Unknown keys are errors, so a misspelt setting never falls back to its default unnoticed."""

    model_config = ConfigDict(extra="forbid", frozen=True)
