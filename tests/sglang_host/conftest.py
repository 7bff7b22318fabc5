import os

from tests import ranks

os.environ.update(
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_HOST_IP="127.0.0.1",
    SGLANG_EXTERNAL_MODEL_PACKAGE="tests.sglang_host.models",
    CUDA_VISIBLE_DEVICES="",
)
ranks.PRELOADED.append("tests.sglang_host.engine")
