"""`python -m tests.serve.sweep [TYPE ...]`: every family that loads must be served rightly, or refused at start."""

import sys
import tempfile

import torch

from rtp_llm_mori import from_pretrained
from rtp_llm_mori.hosts.transformers.tokenizer import quiet_libraries
from tests.serve.engines import alone, load, mixed_requests, serve_requests
from tests.transformers_host import sweep as loading


def verdict(family, folder):
    if not loading.verdict(family, folder).startswith("matches"):
        return "untested: it does not load"
    try:
        batcher = load(folder)
    except ValueError as error:
        return f"refused: {error}"
    requests = [request._replace(stop_token_ids=()) for request in mixed_requests(4, longest_answer=5)]
    plain = from_pretrained(folder, device="cpu")
    return (
        "matches"
        if serve_requests(batcher, requests)[0] == [alone(plain, request) for request in requests]
        else "WRONG"
    )


if __name__ == "__main__":
    quiet_libraries(show_progress=False)
    for family in sys.argv[1:] or loading.families():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            try:
                print(family, verdict(family, folder), flush=True)
            except Exception as error:
                print(family, f"WRONG: {error!r:.300}", flush=True)
