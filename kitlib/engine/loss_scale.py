"""float16's loss scale: the loss is multiplied by it, so that small gradients do not round to zero."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from kitlib.tasks.kinds import Array

_Tree = TypeVar("_Tree")
_FIRST = 2.0**13  # Low enough that a short run does not spend its steps on finding the scale.
_LARGEST = 2.0**24
_STEPS_TO_DOUBLE = 500


class LossScale(NamedTuple):
    """It halves at each step that overflows, and doubles after a stretch of steps that do not."""

    factor: Array
    good_steps: Array  # Since the factor last changed.
    skipped_steps: Array  # Since the fold began.

    @classmethod
    def first(cls) -> "LossScale":
        return cls(np.array(_FIRST, np.float32), np.array(0, np.int32), np.array(0, np.int32))

    def after(self, is_finite: Array) -> "LossScale":
        good_steps = jnp.where(is_finite, self.good_steps + 1, 0)
        doubles = good_steps == _STEPS_TO_DOUBLE
        raised = jnp.where(doubles, jnp.minimum(2 * self.factor, _LARGEST), self.factor)
        return LossScale(
            factor=jnp.where(is_finite, raised, self.factor / 2),
            good_steps=jnp.where(doubles, 0, good_steps),
            skipped_steps=self.skipped_steps + ~is_finite,
        )


def all_finite(arrays: object) -> jax.Array:
    return jnp.stack([jnp.isfinite(array).all() for array in jax.tree.leaves(arrays)]).all()


def unless_skipped(is_finite: Array, after: _Tree, before: _Tree) -> _Tree:
    """A skipped step changes no real number. Counts and seeds move on, so that steps keep their numbers."""

    def chosen(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(is_finite, new, old) if jnp.issubdtype(new.dtype, jnp.floating) else new

    return jax.tree.map(chosen, after, before)
