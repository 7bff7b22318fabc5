"""The real command, with ranks that fork from one import of the libraries instead of each making its own."""

import sys
from functools import partial

import torch.multiprocessing as mp
import transformers.models.qwen3_moe.modeling_qwen3_moe  # noqa: F401

import rtp_llm_mori.serve.server  # noqa: F401
from rtp_llm_mori.cli.main import main

if __name__ == "__main__":
    mp.start_processes = partial(mp.start_processes, start_method="fork")
    sys.exit(main())
