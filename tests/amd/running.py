"""Running a check with the test device as its card."""

import pytest

from tests.amd.device import driver
from tests.kernels import layers
from tests.kernels.layers import Layer, needs_triton
from tests.ranks import interpreting, run_ranks

ARCHS = ("gfx942", "gfx950")
FORMATS = (*layers.FORMATS, "nvfp4", "int4")  # `test_4bit.py` executes the other INT4 formats with one tile
on_both = [pytest.mark.amd_interpreted, needs_triton, pytest.mark.parametrize("arch", ARCHS)]  # for `pytestmark`


def start(arch, **options):
    """From now on, what Triton would interpret is compiled for `arch` and executed. It gives the tensors' device."""
    driver.install(arch, **options)
    build = Layer.__init__
    Layer.__init__ = lambda *args, **fields: build(*args, **fields | {"arch": arch})
    return interpreting()


def _started(arch, check, args):
    check(start(arch), *args)
    assert driver.launches, "no kernel was executed"
    return set(driver.launches)


def on_amd(arch, check, *args):
    """`check(device, *args)`, in a process of its own. It gives the names of the kernels that were executed."""
    return run_ranks(1, _started, arch, check, args, deadline_s=280)[0]
