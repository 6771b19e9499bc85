"""Batches reuse their memory, and depend on no number of threads."""

from functools import cache

import numpy as np
import pytest

from kitlib.inputs import pipeline
from kitlib.inputs.batches import TrainingBatches
from kitlib.inputs.examples import Examples
from kitlib.inputs.readers import record_pixels
from tests.support import TINY


def numbered_batches():
    fills = (lambda out, part, number=number: out.fill(number) for number in range(60))
    return pipeline.in_parallel(fills, 4, (8, 8))


def test_a_batchs_memory_is_used_again_but_never_while_a_view_of_it_lives():
    assert len({batch.ctypes.data for batch in numbered_batches()}) < 15
    corners = [batch[0, 0, :2] for batch in numbered_batches()]
    assert [set(corner.ravel()) for corner in corners] == [{number} for number in range(60)]


@pytest.mark.parametrize(("cores", "images_a_task"), [(1, 1), (24, 3), (224, 32)])
def test_the_threads_and_their_shares_change_no_pixel(noisy, monkeypatch, cores, images_a_task):
    config = TINY.replace(augment="winner", batch_size=8)

    def images():
        plan, pixels = TrainingBatches(config, Examples(config, noisy), 0, 1), record_pixels([noisy], config)
        return np.stack(
            [one["images"] for one in pipeline.training_batches(plan, pixels, {}, slice(0, 8), range(20))]
        )

    expected = images()
    monkeypatch.setattr("kitlib.hardware.machine.cores", lambda: cores)
    monkeypatch.setattr(pipeline, "_IMAGES_A_TASK", images_a_task)
    monkeypatch.setattr(pipeline, "_pool", cache(pipeline._pool.__wrapped__))
    np.testing.assert_array_equal(images(), expected)
