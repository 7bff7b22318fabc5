import os
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent


@pytest.fixture(params=["stand-in", "checkout"])
def host(request, monkeypatch):
    """Chooses what `rtp_llm` is in the processes that a test starts."""
    if request.param == "stand-in":
        monkeypatch.delenv("RTP_LLM_SOURCE", raising=False)
    elif not os.environ.get("RTP_LLM_SOURCE"):
        pytest.skip("RTP_LLM_SOURCE names no checkout of RTP-LLM")
    paths = [FOLDER / "path", FOLDER.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
