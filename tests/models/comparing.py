import numpy as np


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, "float64"), np.asarray(expected, "float64")
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()


def assert_same_features(actual, expected):
    assert relative_error(expected[0], expected[1]) > 0.05, "features that ignore the image prove nothing"
    assert relative_error(actual, expected) < 1e-3
