from glob import glob

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

sources = ["bindings/module.cc", *sorted(glob("cpp/*.cc"))]
setup(
    ext_modules=[Pybind11Extension("rtp_llm_mori._C", sources, include_dirs=["."], depends=glob("cpp/*.h"), cxx_std=17)]
)
