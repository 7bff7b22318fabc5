"""The package's folders import only earlier ones, and its root stays light."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import rtp_llm_mori
from rtp_llm_mori.utils.versions import require

PACKAGE = Path(rtp_llm_mori.__file__).parent
CORE = "utils _C config formats spec balancing weights comm kernels wire routers executors strategy layer"
ORDER = [*CORE.split(), "rebalance", "factory", "standalone", "hosts", "measure", "serve", "tools", "cli", "__main__"]


def imports(path):
    """Each dotted name below the package that a file imports, in a function too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                root, _, name = f"{prefix}{alias.name}".partition(".")
                if root == "rtp_llm_mori" and name:
                    yield name


def folder(name):
    return rtp_llm_mori._MODULES.get(name, name).partition(".")[0]


def test_folders_import_only_earlier_ones():
    upward = [
        (str(path), name)
        for path in PACKAGE.rglob("*.py")
        if (own := path.relative_to(PACKAGE).parts[0].removesuffix(".py")) != "__init__"
        for name in imports(path)
        if ORDER.index(folder(name)) > ORDER.index(own)
    ]
    assert upward == []


def test_hosts_take_the_layer_from_the_package_root():
    names = {name for path in (PACKAGE / "hosts").rglob("*.py") for name in imports(path)} - {*rtp_llm_mori.__all__}
    assert {folder(name) for name in names} <= {"utils", "config", "formats", "hosts"}


def test_type_checkers_see_the_names_that_the_root_exports():
    exported = {f"{module}.{name}" for name, module in rtp_llm_mori._MODULES.items()}
    assert set(imports(PACKAGE / "__init__.py")) == exported


def test_the_root_and_the_config_do_not_import_torch():
    check = "import sys, rtp_llm_mori.config; rtp_llm_mori.MoeConfig.from_env(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_a_library_that_is_old_or_absent_is_named_with_the_fix():
    require("pytest", "1.10", "this")
    with pytest.raises(ImportError, match=rf"this needs pytest 100 or later, and {pytest.__version__} is .*>=100'"):
        require("pytest", "100", "this")
    with pytest.raises(ImportError, match="none is installed"):
        require("rtp-llm-mori-absent", "1", "this")
