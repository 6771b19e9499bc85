"""Recomputing activations in the backward pass, for a model of any kind.

The traced forward pass is cut into pieces, and only what crosses a cut is kept.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, Literal

_PIECES = 12


def rematerialised(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, with the same gradients."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    program = traced.jaxpr
    given = [*traced.consts, *jax.tree.leaves(arguments)]
    values = dict(zip([*program.constvars, *program.invars], given, strict=True))
    last_use = {one: place for place, step in enumerate(program.eqns) for one in _variables(step.invars)}
    last_use |= dict.fromkeys(_variables(program.outvars), len(program.eqns))
    for start, stop in pairwise(_cuts(program, last_use)):
        steps = program.eqns[start:stop]
        read = dict.fromkeys(one for step in steps for one in _variables(step.invars))
        inputs = [one for one in read if one in values]
        outputs = [one for step in steps for one in step.outvars if last_use.get(one, 0) >= stop]
        piece = program.replace(constvars=[], invars=inputs, outvars=outputs, eqns=steps)
        results = jax.checkpoint(partial(jax.core.eval_jaxpr, piece, []))(*(values[one] for one in inputs))
        values |= zip(outputs, results, strict=True)
    results = [one.val if isinstance(one, Literal) else values[one] for one in program.outvars]
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _cuts(program: Jaxpr, last_use: dict[Any, int]) -> list[int]:
    """Pieces that compute about as many bytes each, cut where the fewest are still needed."""
    count = len(program.eqns)
    made, freed = np.zeros(count + 1), np.zeros(count + 1)
    for place, step in enumerate(program.eqns):
        for one in step.outvars:
            size = one.aval.size * one.aval.dtype.itemsize  # type: ignore[attr-defined]
            made[place] += size
            freed[last_use.get(one, place)] += size
    needed, nearest = np.cumsum(made - freed)[:count], np.rint(_PIECES * np.cumsum(made[:count]) / made.sum())
    near_each_cut = (np.flatnonzero(nearest == number) for number in range(1, _PIECES))
    return sorted({0, count, *(int(near[needed[near].argmin()]) + 1 for near in near_each_cut if len(near))})


def _variables(atoms: Any) -> list[Any]:
    return [one for one in atoms if not isinstance(one, Literal)]
