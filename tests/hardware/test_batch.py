import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import kitlib as kit


def test_the_reference_fold_has_102_steps():
    steps = kit.steps_per_epoch(np.int64(26156), 32, 8)
    assert (steps, type(steps)) == (102, int)


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 512), st.integers(1, 64))
def test_an_epoch_drops_less_than_one_global_batch(n, batch_size, replicas):
    batch = batch_size * replicas
    if n < batch:
        with pytest.raises(kit.KitError, match="no steps"):
            kit.steps_per_epoch(n, batch_size, replicas)
    else:
        assert 0 <= n - kit.steps_per_epoch(n, batch_size, replicas) * batch < batch


@pytest.mark.parametrize(
    "arguments", [(100.0, 4, 8), (100, 0, 8), (100, 4, -1), (100, True, 8), ("100", 4, 8)]
)
def test_only_whole_numbers_are_taken(arguments):
    with pytest.raises(kit.KitError, match="whole number"):
        kit.steps_per_epoch(*arguments)
