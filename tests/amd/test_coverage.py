"""No kernel reaches AMD cards without having been executed."""

import re
from pathlib import Path

import rtp_llm_mori
from tests.amd.test_contract import SCENARIOS

HOPPER_ONLY = {"quantize_to_pairs"}


def test_every_kernel_is_executed():
    sources = "".join(path.read_text() for path in Path(rtp_llm_mori.__file__).parent.rglob("*.py"))
    launched = set(re.findall(r"\bLaunch\(\s*(?:\w+\.)?(\w+),", sources))
    kernels = {name for name in launched if f"def {name}(" in sources}
    assert "grouped_gemm" in kernels and kernels <= HOPPER_ONLY.union(*SCENARIOS.values())
