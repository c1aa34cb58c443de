"""Reads move before the update of their array, at a cost that is linear in the program."""

from unittest import mock

import numpy as np

from stagedflow._compiler.tensor import ordering
from stagedflow._compiler.tensor.ir import Block, Op, Value


def test_a_loop_that_initializes_many_carries_from_one_array():
    zeros, doubled, *finals = (Value((100,), np.dtype("f4")) for _ in range(50))
    loop, read = Op("while", [zeros] * len(finals), finals), Op("add", [zeros, zeros], [doubled])
    with mock.patch.object(
        ordering, "_find_unscheduled_dependencies", wraps=ordering._find_unscheduled_dependencies
    ) as search:
        assert ordering.schedule_reads_first(Block([zeros], [loop, read], [doubled, *finals])).ops == [read, loop]
    assert search.call_count <= 2
