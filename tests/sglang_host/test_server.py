"""The command, and SGLang's own way to start: spawned processes, each of which loads the plugin afresh."""

import os
import sys
from pathlib import Path

import pytest
import torch

from tests.engines.models import SHORT, checkpoint
from tests.engines.servers import server
from tests.transformers_host.checkpoints import byte_tokenizer, stock_model

FOLDER = Path(__file__).parent


@pytest.mark.timeout(600)
def test_a_model_answers_through_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, [FOLDER / "path", FOLDER.parents[1]])))
    folder, tokenizer = checkpoint(tmp_path / "model", "qwen3_moe"), byte_tokenizer()
    tokenizer.save_pretrained(folder)
    flags = (
        f"--model-path={folder} --device=cpu --dtype=float32 --attention-backend=torch_native --grammar-backend=none "
        "--sampling-backend=pytorch --disable-overlap-schedule --max-total-tokens=256 --skip-server-warmup"
    )
    with server([sys.executable, "-m", "rtp_llm_mori", "sglang", *flags.split()], tmp_path / "log") as client:
        reply = client.completions.create(model="model", prompt=SHORT.prompt, max_tokens=1, temperature=0, logprobs=1)
    best = stock_model(folder)(torch.tensor([SHORT.prompt])).logits[0, -1].log_softmax(-1).max().item()
    assert reply.choices[0].logprobs.token_logprobs == pytest.approx([best], abs=1e-4)
    assert "fp32 experts on 1 x cpu" in (tmp_path / "log").read_text()
