import os
import sys
from pathlib import Path

import torch

from tests import ranks

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", GLOO_SOCKET_IFNAME="lo"
)
if not torch.cuda.device_count():
    paths = [str(Path(__file__).parent / "path"), str(Path(__file__).parents[2])]
    sys.path.append(paths[0])  # a rank takes its path from this process
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")])),
        # With these two, vLLM keeps Triton and so uses its GPU model runner, interpreted.
        TRITON_INTERPRET="1",
        CUDA_VISIBLE_DEVICES="",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
    )
    ranks.PRELOADED.append("tests.vllm_host.engine")
