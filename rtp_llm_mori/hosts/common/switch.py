"""The variables that turn the plugin on. An engine imports this in every process, asked for or not."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rtp_llm_mori.config import MoeConfig

SWITCH = "RTP_LLM_MORI"
ENTRY_POINT = "rtp_llm_mori"  # our name in each engine's group of plugins
_MORI_SWITCH = "USE_MORI_EP"


def options_if_asked_for() -> "MoeConfig | None":
    given = {name: text for name in (SWITCH, _MORI_SWITCH) if (text := os.environ.get(name, "").strip())}
    if not given:
        return None
    # Only now: an engine logs a failed import and serves on, but it stops for an error raised here.
    from rtp_llm_mori.config import MoeConfig

    (boolean,) = (option for option in MoeConfig.options() if option.env == _MORI_SWITCH)
    on = {name: boolean.parse(text, name) for name, text in given.items()}
    if on == {SWITCH: False, _MORI_SWITCH: True}:
        raise ValueError(f"{SWITCH} turns the plugin off and {_MORI_SWITCH} asks for it; unset one of them")
    return MoeConfig.from_env() if any(on.values()) else None


def variables_for(options: "MoeConfig") -> dict[str, str]:
    """The environment in which `options_if_asked_for` gives these."""
    return {SWITCH: "1"} | {
        option.env: str(getattr(options, option.name)) for option in options.options() if option.env
    }
