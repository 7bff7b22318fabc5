"""What the tests of vLLM and SGLang share, and those that need neither."""

import pytest

pytest.register_assert_rewrite("tests.engines.models")
