"""The mark of tests that run the exact strategy."""

import pytest

from support import IS_FREE_THREADED

needs_solver = pytest.mark.skipif(IS_FREE_THREADED, reason="omnimalloc has no such wheels")
