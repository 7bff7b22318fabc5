"""Several of a kernel's constants as one argument."""

from dataclasses import fields
from typing import Any


class Constants(dict[str, Any]):
    """The base of a frozen dataclass. Once a host installs a compile hook, Triton writes every constant as JSON."""

    def __post_init__(self) -> None:
        self.update({field.name: getattr(self, field.name) for field in fields(self)})  # type: ignore[arg-type]
