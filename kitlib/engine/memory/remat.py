"""Recomputing activations in the backward pass, for a model of any kind.

The traced forward pass is cut into pieces, and only what crosses a cut is kept.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var

_PIECES = 12


def rematerialised(function: Callable[..., Any], *arguments: Any, on_a_cpu: bool = False) -> Any:
    """`function(*arguments)`, with the same gradients."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    program = _without_unused(traced.jaxpr)
    given = [*traced.consts, *jax.tree.leaves(arguments)]
    values = dict(zip([*program.constvars, *program.invars], given, strict=True))
    last_use = {value: place for place, step in enumerate(program.eqns) for value in _variables(step.invars)}
    last_use |= dict.fromkeys(_variables(program.outvars), len(program.eqns))
    for start, stop in pairwise(_cuts(program, last_use)):
        steps = program.eqns[start:stop]
        read = dict.fromkeys(value for step in steps for value in _variables(step.invars))
        inputs = [value for value in read if value in values]
        outputs = [value for step in steps for value in step.outvars if last_use.get(value, 0) >= stop]
        piece = program.replace(constvars=[], invars=inputs, outvars=outputs, eqns=steps)
        recomputed = _in_its_turn if on_a_cpu else jax.checkpoint
        run_piece = recomputed(partial(jax.core.eval_jaxpr, piece, []))
        values |= zip(outputs, run_piece(*(values[value] for value in inputs)), strict=True)
    results = [value.val if isinstance(value, Literal) else values[value] for value in program.outvars]
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _in_its_turn(piece: Callable[..., list[Any]]) -> Callable[..., list[Any]]:
    """As `jax.checkpoint`, whose barriers a CPU's compiler drops: it would recompute all pieces at once.

    Here a piece is recomputed inside a branch that its gradients choose, so it has to wait for them.
    """

    def forward(*inputs: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return piece(*inputs), inputs

    def backward(inputs: tuple[Any, ...], gradients: list[Any]) -> tuple[Any, ...]:
        def recomputed() -> tuple[Any, ...]:
            found = jax.vjp(piece, *inputs)[1](gradients)
            return tuple(gradient if _is_real(gradient) else None for gradient in found)

        def lost() -> tuple[Any, ...]:
            return tuple(jnp.full_like(value, jnp.nan) if _is_real(value) else None for value in inputs)

        has_nan = [jnp.isnan(gradient).any() for gradient in gradients if _is_real(gradient)]
        return jax.lax.cond(jnp.array(has_nan, bool).any(), lost, recomputed)

    function = jax.custom_vjp(lambda *inputs: piece(*inputs))
    function.defvjp(forward, backward)
    return function


def _is_real(value: Any) -> bool:
    return jnp.issubdtype(jax.typeof(value).dtype, jnp.floating)


def _without_unused(program: Jaxpr) -> Jaxpr:
    """What only an unused result reads would be carried across the cuts for nothing."""
    needed = set(_variables(program.outvars))
    steps = []
    for step in reversed(program.eqns):
        if step.effects or needed.intersection(step.outvars):
            needed.update(_variables(step.invars))
            steps.append(step)
    return program.replace(eqns=steps[::-1])


def _cuts(program: Jaxpr, last_use: dict[Var, int]) -> list[int]:
    """Pieces that compute about as many bytes each, cut where the fewest are still needed."""
    count = len(program.eqns)
    made = np.zeros(count + 1)
    freed = np.zeros(count + 1)
    for place, step in enumerate(program.eqns):
        for value in step.outvars:
            size = value.aval.size * value.aval.dtype.itemsize  # type: ignore[attr-defined]
            made[place] += size
            freed[last_use.get(value, place)] += size
    needed = np.cumsum(made - freed)[:count]
    nearest_cut = np.rint(_PIECES * np.cumsum(made[:count]) / made.sum())
    cuts = {0, count}
    for number in range(1, _PIECES):
        places = np.flatnonzero(nearest_cut == number)
        if len(places):
            cuts.add(int(places[needed[places].argmin()]) + 1)
    return sorted(cuts)


def _variables(atoms: Iterable[Var | Literal]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
