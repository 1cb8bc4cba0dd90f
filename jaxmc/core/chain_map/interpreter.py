"""Replay a one-chain program on many chains: calls, loops and branches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxmc.core.chain_map.rules import RULES
from jaxmc.core.chain_map.values import CHAIN_AXIS, HALF_CALL, Value, materialise
from jaxmc.core.jaxprs import own_constants, reached_outputs

Program = Any  # A jaxpr with its constants; the class differs between JAX versions.

# Custom derivatives can be inlined because gradients are taken before mapping, never after.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


@dataclass(frozen=True)
class Interpreter:
    size: int

    def run(self, program: Program, args: Sequence[Value]) -> list[Value]:
        jaxpr = program.jaxpr
        known = dict(zip(jaxpr.invars, args, strict=True))
        for variable, constant in zip(jaxpr.constvars, own_constants(program), strict=True):
            known[variable] = Value(constant, False)

        def read(atom: Any) -> Value:
            aval = atom.aval
            if isinstance(atom, Literal):
                return Value(np.array(atom.val, aval.dtype), False)
            return known[atom]

        for eqn in jaxpr.eqns:
            with eqn.ctx.manager:
                outputs = self._apply(eqn, [read(atom) for atom in eqn.invars])
            known.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _apply(self, eqn: JaxprEqn, args: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if name == "jit" and eqn.params["name"] == HALF_CALL and self.size % 2 == 0:
            return self._half(eqn.params["jaxpr"], args)
        if name in _CALLS:
            return self.run(eqn.params[_CALLS[name]], args)
        if name in ("while", "scan", "cond"):
            return getattr(self, f"_{name}")(eqn, args)
        if _is_about_chains(eqn, "axis_index"):
            return [Value(np.arange(self.size, dtype=np.int32), True)]
        if _is_about_chains(eqn, "all_gather") and not eqn.params["tiled"]:
            axis = eqn.params["all_gather_dimension"]
            return [Value(jnp.moveaxis(args[0].spread(self.size), -1, axis), False)]

        def bind(*arrays: Any) -> Any:
            return eqn.primitive.bind(*arrays, **eqn.params)

        mapped = any(arg.mapped for arg in args)
        outputs = RULES[name](eqn, self.size, *args) if mapped and name in RULES else None
        if outputs is None:
            axes = tuple(-1 if arg.mapped else None for arg in args)
            deferred = jax.vmap(bind, axes, -1, axis_name=CHAIN_AXIS) if mapped else bind
            outputs = deferred(*(arg.array for arg in args))
        outputs = outputs if eqn.primitive.multiple_results else [outputs]
        return [Value(output, mapped) for output in outputs]

    def _half(self, program: Program, args: list[Value]) -> list[Value]:
        parity = args[-1].array

        def narrowed(array: Any) -> Any:
            pairs = array.reshape(*array.shape[:-1], self.size // 2, 2)
            return jnp.where(parity == 0, pairs[..., 0], pairs[..., 1])

        def widened(array: Any) -> Any:
            return jnp.repeat(array, 2, -1)

        outputs = Interpreter(self.size // 2).run(program, _map_mapped(narrowed, args))
        return _map_mapped(widened, outputs)

    def _while(self, eqn: JaxprEqn, args: list[Value]) -> list[Value]:
        test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        first_body, first_carry = np.cumsum(
            [eqn.params["cond_nconsts"], eqn.params["body_nconsts"]]
        )
        test_consts, body_consts = args[:first_body], args[first_body:first_carry]
        flags = _mapped_carry(body, _flags(body_consts), _flags(args[first_carry:]), [])
        (ragged,) = _mapped_outputs(test, _flags(test_consts) + flags)
        flags = [flag or ragged for flag in flags]

        def going(carry: list[Any]) -> Any:
            return self.run(test, test_consts + _wrap(carry, flags))[0]

        def advance(carry: list[Any]) -> list[Any]:
            moved = self._arrays(self.run(body, body_consts + _wrap(carry, flags)), flags)
            active = going(carry)
            if not (active.mapped or active.shape):
                return moved
            # Whatever has finished keeps its carry while it waits. Besides chains, a loop that
            # was already under `vmap` has a test with axes, which lead each part of the carry.
            axes = range(len(active.shape))

            def keep(new: Any, old: Any) -> Any:
                placed = (*axes, *[new.ndim - 1] * active.mapped)
                return lax.select(lax.broadcast_in_dim(active.array, new.shape, placed), new, old)

            return [keep(new, old) for new, old in zip(moved, carry, strict=True)]

        start = self._arrays(args[first_carry:], flags)
        return _wrap(lax.while_loop(lambda carry: going(carry).array.any(), advance, start), flags)

    def _scan(self, eqn: JaxprEqn, args: list[Value]) -> list[Value]:
        body = eqn.params["jaxpr"]
        # Scanned values have one more axis outside the body than inside it.
        num_carry = _count_same_rank(eqn.outvars, body.jaxpr.outvars)
        first_scanned = _count_same_rank(eqn.invars, body.jaxpr.invars)
        consts, scanned = args[: first_scanned - num_carry], args[first_scanned:]
        start = args[first_scanned - num_carry : first_scanned]
        flags = _mapped_carry(body, _flags(consts), _flags(start), _flags(scanned))
        stacked = _mapped_outputs(body, _flags(consts) + flags + _flags(scanned))[num_carry:]

        def advance(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = self.run(body, consts + _wrap(carry, flags) + _wrap(slices, _flags(scanned)))
            arrays = self._arrays(outputs, flags + stacked)
            return arrays[:num_carry], arrays[num_carry:]

        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        inputs = [value.array for value in scanned]
        carry, outputs = lax.scan(advance, self._arrays(start, flags), inputs, **options)
        return _wrap(carry + outputs, flags + stacked)

    def _cond(self, eqn: JaxprEqn, args: list[Value]) -> list[Value]:
        index, *operands = args
        branches = eqn.params["branches"]
        if index.mapped:
            results = zip(*(self.run(branch, operands) for branch in branches), strict=True)
            return [
                Value(
                    lax.select_n(index.spread(self.size, cases[0].shape), *self._all(cases)), True
                )
                for cases in results
            ]
        per_branch = [_mapped_outputs(branch, _flags(operands)) for branch in branches]
        flags = [any(column) for column in zip(*per_branch, strict=True)]
        runs = [lambda b=branch: self._arrays(self.run(b, operands), flags) for branch in branches]
        if platforms := eqn.params.get("branches_platforms"):
            on_cpu = (i for i, names in enumerate(platforms) if names is None or "cpu" in names)
            return _wrap(runs[next(on_cpu)](), flags)
        return _wrap(lax.switch(index.array, runs), flags)

    def _all(self, values: Sequence[Value]) -> list[Any]:
        return [value.spread(self.size) for value in values]

    def _arrays(self, values: Sequence[Value], flags: list[bool]) -> list[Any]:
        pairs = zip(values, flags, strict=True)
        return [value.spread(self.size) if flag else value.array for value, flag in pairs]


def _flags(values: Sequence[Value]) -> list[bool]:
    return [value.mapped for value in values]


def _wrap(arrays: Sequence[Any], flags: list[bool]) -> list[Value]:
    return [Value(*pair) for pair in zip(arrays, flags, strict=True)]


def _map_mapped(fn: Callable[[Any], Any], values: Sequence[Value]) -> list[Value]:
    """Change the arrays that have a chain axis, once: they may have many consumers."""
    changed = iter(materialise([fn(value.array) for value in values if value.mapped]))
    return [Value(next(changed), True) if value.mapped else value for value in values]


def _is_about_chains(eqn: JaxprEqn, name: str) -> bool:
    return eqn.primitive.name == name and eqn.params["axis_name"] in (CHAIN_AXIS, (CHAIN_AXIS,))


def _count_same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))


def _mapped_outputs(program: Program, flags: list[bool]) -> list[bool]:
    """Which outputs may differ between chains, given which inputs do."""
    return reached_outputs(program, flags, lambda eqn: _is_about_chains(eqn, "axis_index"))


def _mapped_carry(
    body: Program, before: list[bool], carry: list[bool], after: list[bool]
) -> list[bool]:
    """Which parts of a loop's carry come to differ between chains."""
    while True:
        outputs = _mapped_outputs(body, before + carry + after)
        grown = [old or new for old, new in zip(carry, outputs, strict=False)]
        if grown == carry:
            return carry
        carry = grown
