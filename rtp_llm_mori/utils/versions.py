"""Which releases are installed."""

import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, entry_points, version
from pathlib import Path

from packaging.version import Version

# ROCm's builds go by several names.
_DISTRIBUTIONS = {
    "rtp-llm-mori": ("rtp-llm-mori",),
    "triton": ("triton", "triton-rocm", "pytorch-triton-rocm"),
    "mori": ("amd-mori", "mori"),
    "aiter": ("amd-aiter", "aiter"),
}


def require(distribution: str, oldest: str, needed_by: str) -> None:
    """Installing this package upgrades none of a host's, so each use of a library checks its version."""
    found = _installed(distribution)
    if found is None or Version(Version(found).base_version) < Version(oldest):
        raise ImportError(
            f"{needed_by} needs {distribution} {oldest} or later, and {found or 'none'} is installed; "
            f"run pip install '{distribution}>={oldest}'"
        )


@cache
def kernel_libraries() -> dict[str, str | None]:
    """Those that a layer's speed depends on, packages that add a router or an executor among them."""
    import torch  # here, so that `require` can be called without it

    found: dict[str, str | None] = {"torch": str(torch.__version__)}
    found |= {"ROCm": torch.version.hip} if torch.version.hip else {"CUDA": torch.version.cuda}
    for library, names in _DISTRIBUTIONS.items():
        found[library] = next(filter(None, map(_installed, names)), None)
    plugins = [*entry_points(group="rtp_llm_mori.routers"), *entry_points(group="rtp_llm_mori.executors")]
    return found | {plugin.dist.name: plugin.dist.version for plugin in plugins if plugin.dist}


def libraries() -> dict[str, str | None]:
    return {"python": platform.python_version(), **kernel_libraries(), "transformers": _installed("transformers")}


def commit() -> str | None:
    """Of this package, where it runs from a checkout."""
    root = Path(__file__).parents[2]
    with suppress(OSError, subprocess.CalledProcessError):
        if (root / ".git").exists():
            command = ["git", "--no-optional-locks", "describe", "--always", "--abbrev=12", "--exclude=*", "--dirty"]
            return subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout.strip()
    return None


def _installed(distribution: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(distribution)
    return None
