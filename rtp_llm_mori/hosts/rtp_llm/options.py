"""How the launcher's options reach every worker, and what the host is told in their place."""

import json
import os

from rtp_llm_mori.config import RUNTIME_FIELDS, MoeConfig

# The host has these switches too. Its own MoRI would take the one heap, and its fake balance raises on ROCm.
TAKEN_OVER = ("use_mori_ep", "fake_balance_expert")
# Left unset, the host turns these on by itself. A user who sets DeepEP's is refused, not overruled.
_OFF_BY_DEFAULT = ("USE_DEEPEP_MOE", "USE_DEEPEP_LOW_LATENCY", "USE_ALL_GATHER")
_OPTIONS = "RTP_LLM_MORI_OPTIONS"


def server_environment(options: MoeConfig) -> dict[str, str]:
    ours = {_OPTIONS: json.dumps({name: getattr(options, name) for name in RUNTIME_FIELDS})}
    return dict.fromkeys(_OFF_BY_DEFAULT, "0") | dict(os.environ) | {name.upper(): "0" for name in TAKEN_OVER} | ours


def inherited_options() -> MoeConfig:
    if _OPTIONS not in os.environ:
        raise ValueError(f"{_OPTIONS} is not set; start the server with `rtp-llm-mori rtp-llm`")
    return MoeConfig(**json.loads(os.environ[_OPTIONS]))
