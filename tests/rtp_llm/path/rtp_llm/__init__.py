"""`rtp_llm` for tests: the engine beside this file, over a checkout if one is named, else over the stand-in."""

import os

from tests.rtp_llm import checkout, stand_in

if source := os.environ.get("RTP_LLM_SOURCE"):
    __path__.append(f"{source}/rtp_llm")
    parts = checkout.install()
else:
    parts = stand_in.install()
