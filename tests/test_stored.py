import pytest

from rtp_llm_mori.utils.json_file import locked


@pytest.mark.timeout(20)
def test_a_lock_that_cannot_be_made_is_an_error_and_not_a_wait(tmp_path):
    (tmp_path / ".table.lock").symlink_to(tmp_path / "gone" / "lock")
    with pytest.raises(FileNotFoundError), locked(tmp_path / "table"):
        pass
