"""Bazel's way into pytest."""

import os
import sys

import pytest

if __name__ == "__main__":
    os.environ["HOME"] = os.environ["TEST_TMPDIR"]  # for Triton's and MoRI's caches
    sys.exit(pytest.main(["-p", "no:cacheprovider", *sys.argv[1:]]))
