"""What the machine has, and what each router and executor says of a layer."""

import os
import socket
from dataclasses import dataclass, replace

from rtp_llm_mori.spec.layer_spec import LayerSpec
from rtp_llm_mori.strategy.select import candidates, choose


@dataclass(frozen=True)
class Device:
    host: str
    device: str
    name: str
    arch: str
    num_sms: int

    @classmethod
    def of(cls, case: LayerSpec) -> "Device":
        card = case.hardware
        return cls(socket.gethostname(), str(card.device), card.name, card.arch, card.num_sms)


@dataclass(frozen=True)
class Verdicts:
    format: str
    chosen: str  # what a model would get under the given options, or the error that it would
    parts: dict[str, str]  # by router or executor

    @classmethod
    def of(cls, case: LayerSpec) -> "Verdicts":
        parts = _verdicts_by_name(case)
        try:
            return cls(case.format.name, choose(case).title, parts)
        except ValueError as error:
            return cls(case.format.name, str(error), parts)


def environment() -> dict[str, str]:
    """The variables that change what MoRI and AITER do."""
    return {name: os.environ[name] for name in sorted(os.environ) if name.startswith(("MORI_", "AITER_"))}


def _verdicts_by_name(case: LayerSpec) -> dict[str, str]:
    """Each is also asked by name, since an option that is off would hide a library that does not load."""
    verdicts = {}
    for index, (kind, part, unasked) in enumerate(candidates(case)):
        asked = candidates(replace(case, config=case.config.replace(**{kind: part.name})))[index].refusal
        verdicts[part.__name__] = (
            f"declines: {asked}" if asked else f"usable if asked for: {unasked}" if unasked else "usable"
        )
    return verdicts
