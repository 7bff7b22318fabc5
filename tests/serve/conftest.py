import pytest

from tests.transformers_host.checkpoints import small_checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return small_checkpoint(tmp_path_factory.mktemp("served"), "qwen3_moe", max_position_embeddings=8192)
