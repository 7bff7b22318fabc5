import pytest


@pytest.fixture(autouse=True)
def no_mori_settings_in_the_environment(monkeypatch):
    for name in ("MORI_SHMEM_HEAP_SIZE", "MORI_EP_LAUNCH_CONFIG_MODE", "MORI_EP_COMM", "MORI_EP_TUNING_CONFIG"):
        monkeypatch.delenv(name, raising=False)
