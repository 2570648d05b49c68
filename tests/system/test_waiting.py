import time

import numpy as np

from allocator_core.system.waiting import deadline_after


def test_a_narrow_timeout_does_not_round_the_clock():
    assert time.monotonic() + 0.499 < deadline_after(np.float16(0.5)) < time.monotonic() + 0.501
