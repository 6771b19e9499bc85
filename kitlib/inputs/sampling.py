"""Which examples an epoch holds, and in what order."""

import numpy as np

from kitlib._errors import KitError
from kitlib.config.recipe import Config
from kitlib.inputs.keys import shuffled


class Sampler:
    """An epoch's order depends on (seed, fold, epoch) and on `rows`, and on nothing else."""

    def __init__(self, config: Config, fold: int, rows: np.ndarray, positive: np.ndarray) -> None:
        self._key = (config.seed, fold)
        self._draws = _draws_per_pass(config, rows, positive[rows])
        self._per_pass = sum(count for _, count in self._draws)
        self.size = config.epoch_size or self._per_pass

    def order(self, epoch: int) -> np.ndarray:
        passes = -(-self.size // self._per_pass)
        return np.concatenate([self._one_pass(epoch, number) for number in range(passes)])[: self.size]

    def _one_pass(self, epoch: int, number: int) -> np.ndarray:
        key = (*self._key, epoch, number)
        # np.resize repeats whole copies first, so up-sampling treats all rows alike.
        drawn = [
            np.resize(shuffled(rows, *key, part), count) for part, (rows, count) in enumerate(self._draws)
        ]
        return shuffled(np.concatenate(drawn), *key, "order")


def _draws_per_pass(config: Config, rows: np.ndarray, positive: np.ndarray) -> list[tuple[np.ndarray, int]]:
    share = config.positive_share
    if share is None:
        return [(rows, len(rows))]
    if share < positive.mean():
        raise KitError(
            f"positive_share={share} is below the {positive.mean():.3f} that the training rows already have. "
            "Choose a larger share, or None."
        )
    positives, negatives = rows[positive], rows[~positive]
    if config.resample == "down":
        return [(positives, len(positives)), (negatives, round(len(positives) * (1 - share) / share))]
    return [(positives, round(len(negatives) * share / (1 - share))), (negatives, len(negatives))]
