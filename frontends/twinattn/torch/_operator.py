"""Turns an `Op` into `torch.ops.twinattn` ops, with fake implementations, autograd and `vmap`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from twinattn._ops.op import Numbers, Op
from twinattn.torch._autograd import record, refuse_derivatives
from twinattn.torch._batching import run_mapped
from twinattn.torch._eager import is_compiling, is_plain, transforms_active
from twinattn.torch._launch import DTYPES, Launch, Tensors, remember
from twinattn.torch._sharding import add_sharding_rule, register_sharding_rules

LIBRARY = torch.library.Library("twinattn", "FRAGMENT")

_SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float", str: "str"}


def _needs_no_derivative(arguments: Sequence[Any]) -> bool:
    recording = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
    return not recording and forward_ad._current_level < 0


def _below_autograd(overload: Any, arguments: Sequence[Any]) -> Any:
    register_sharding_rules()
    with torch._C._AutoDispatchBelowAutograd():
        return overload(*arguments)


def _fix_offset(view: Tensor) -> None:
    """Inductor takes a mutated view's symbolic offset for 0, and would write `cache[1]` over `cache[0]`.

    Guarding on the sizes that the offset depends on makes it a constant.
    """
    offset = view.storage_offset()
    if not isinstance(offset, torch.SymInt):
        return
    expression, environment = offset.node.expr, offset.node.shape_env
    # A graph input's own offset is safe, and guarding on it would compile once for every layer's cache.
    if not any("STORAGE_OFFSET" in repr(source) for source in environment.var_to_sources.get(expression, ())):
        for symbol in expression.free_symbols:
            environment.evaluate_expr(symbol)


class Operator:
    """Defines `torch.ops.twinattn.<name>`. Calling this object takes the cheapest route that is right.

    An op that mutates nothing takes `wanted`, the names of the results to return. One that fills its
    arguments gets a twin, `<name>_functional`, which is what `torch.func` and `create_graph` see.
    """

    def __init__(self, op: Op) -> None:
        self.op = op
        self.launches: dict[tuple[Any, ...], Launch] = {}
        self.parameters: dict[Any, list[str]] = {}
        self.backward = type(self)(op.backward) if op.backward else None
        self.mutating: Any = self._define_mutating() if op.fills_arguments or op.updates else None
        self.functional: Any = None if op.updates else self._define_functional()

    def __call__(self, tensors: Tensors, numbers: Numbers, wanted: tuple[str, ...] | None = None) -> Tensors:
        wanted = self.op.results if wanted is None else wanted
        if is_plain(tensors.values()):
            if self.needs_graph(tensors):
                return record(self, self.run, tensors, numbers, wanted)
            return self.run(tensors, numbers, wanted)
        if not is_compiling():
            register_sharding_rules()
        if self.op.updates:
            self.mutating(**tensors, **numbers)
            return {}
        if self.mutating is not None and self._may_fill(tensors):
            results = self.allocate(tensors, numbers, wanted)
            self.mutating(**tensors, **results, **numbers)
            return results
        return self.dispatch(tensors, numbers, wanted)

    def _may_fill(self, tensors: Tensors) -> bool:
        """Otherwise the results' batching, history or placements are for the functional op to decide."""
        distributed = any(hasattr(tensor, "placements") for tensor in tensors.values())
        return not (distributed or transforms_active() or self.needs_graph(tensors))

    def needs_graph(self, tensors: Tensors) -> bool:
        if torch.is_grad_enabled():
            for name, tensor in tensors.items():
                if tensor.requires_grad and self.op.differentiates(name):
                    return True
        return False

    def allocate(self, tensors: Tensors, numbers: Numbers, wanted: Sequence[str]) -> Tensors:
        lead, described = tensors[self.op.inputs[0]], self.op.describe(tensors, numbers)
        return {name: lead.new_empty(described[name][0], dtype=DTYPES[described[name][1]]) for name in wanted}

    def run(self, tensors: Tensors, numbers: Numbers, wanted: tuple[str, ...]) -> Tensors:
        """Straight to the kernel."""
        values = [*tensors.values()]
        key = (
            wanted,
            *tensors,
            *numbers.items(),
            *[(t.shape, t.stride(), t.dtype, t.device) for t in values],
        )
        launch = self.launches.get(key) or remember(
            self.launches, key, Launch(self.op, tensors, numbers, wanted)
        )
        return dict(zip(wanted, launch.run(values), strict=True))

    def dispatch(self, tensors: Tensors, numbers: Numbers, wanted: Sequence[str]) -> Tensors:
        """Through the functional op."""
        results = self.functional(**tensors, **numbers, wanted=" ".join(wanted))
        return dict(zip(wanted, results, strict=True))

    def parse(self, overload: Any, arguments: Sequence[Any]) -> tuple[Tensors, Numbers, tuple[str, ...]]:
        """Names the positional arguments that the dispatcher hands to a kernel."""
        tensors, numbers, wanted = {}, {}, self.op.results if overload is self.functional else ()
        for name, value in zip(self.parameters[overload], arguments, strict=False):
            if value is None:
                continue
            if name in self.op.numbers:
                numbers[name] = value
            elif name != "wanted":
                tensors[name] = value
            elif not set(wanted := tuple(value.split())) <= set(self.op.results):
                raise ValueError(f"{self.op.name}: wanted must be among {self.op.results}, got {value!r}")
        return tensors, numbers, wanted

    def _define(self, name: str, mutated: Sequence[str], ending: str) -> Any:
        op = self.op
        filled = op.results if mutated else ()
        optional = [*op.optional_inputs, *(name for name in filled if name[1:] in op.optional_inputs)]

        def kind(name: str) -> str:
            return f"Tensor({chr(ord('a') + mutated.index(name))}!)" if name in mutated else "Tensor"

        parameters = [f"{kind(name)} {name}" for name in (*op.inputs, *filled) if name not in optional]
        parameters += [f"{kind(name)}? {name}=None" for name in optional]
        parameters += [f"{_SCHEMA_TYPES[type_]}? {name}=None" for name, type_ in op.numbers.items()]
        LIBRARY.define(f"{name}({', '.join(parameters)}{ending}", tags=(torch.Tag.pt2_compliant_tag,))
        overload = getattr(torch.ops.twinattn, name).default
        self.parameters[overload] = [parameter.name for parameter in overload._schema.arguments]
        return overload

    def _register(self, overload: Any, kernel: Any, fake: Any, autograd: Any) -> None:
        def mapped(info: Any, axes: Sequence[int | None], *arguments: Any) -> Any:
            names = self.parameters[overload]
            mapped_axes = {name: axis for name, axis in zip(names, axes, strict=False) if axis is not None}
            return run_mapped(self, overload, info.batch_size, mapped_axes, *self.parse(overload, arguments))

        # After a graph break Dynamo would otherwise try to trace the kernels themselves.
        kernel, autograd = torch._disable_dynamo(kernel), torch._disable_dynamo(autograd)
        LIBRARY.impl(overload, kernel, "CPU")
        LIBRARY.impl(overload, kernel, "CUDA")
        LIBRARY.impl(overload, autograd, "Autograd")
        torch.library.register_fake(overload, fake, lib=LIBRARY)
        torch.library.register_vmap(overload, mapped, lib=LIBRARY)
        add_sharding_rule(self, overload)

    def _define_functional(self) -> Any:
        name = self.op.name + ("_functional" if self.op.fills_arguments else "")
        overload = self._define(name, (), ", str? wanted=None) -> Tensor[]")

        def kernel(*arguments: Any) -> list[Tensor]:
            return list(self.run(*self.parse(overload, arguments)).values())

        def fake(*arguments: Any) -> list[Tensor]:
            return list(self.allocate(*self.parse(overload, arguments)).values())

        def below_autograd(tensors: Tensors, numbers: Numbers, wanted: Sequence[str]) -> Tensors:
            register_sharding_rules()
            with torch._C._AutoDispatchBelowAutograd():
                return self.dispatch(tensors, numbers, wanted)

        def autograd(*arguments: Any) -> list[Tensor]:
            if _needs_no_derivative(arguments):
                return _below_autograd(overload, arguments)
            tensors, numbers, wanted = self.parse(overload, arguments)
            refuse_derivatives(self.op, tensors, reverse=False)
            if self.needs_graph(tensors):
                return list(record(self, below_autograd, tensors, numbers, wanted, dispatched=True).values())
            return list(below_autograd(tensors, numbers, wanted).values())

        self._register(overload, kernel, fake, autograd)
        return overload

    def _define_mutating(self) -> Any:
        mutated = self.op.updates or self.op.results
        overload = self._define(self.op.name, mutated, ") -> ()")

        def kernel(*arguments: Any) -> None:
            self.run(*self.parse(overload, arguments))

        def autograd(*arguments: Any) -> None:
            if not _needs_no_derivative(arguments):
                refuse_derivatives(self.op, self.parse(overload, arguments)[0], reverse=True)
            _below_autograd(overload, arguments)

        def fake(*arguments: Any) -> None:
            for name, tensor in self.parse(overload, arguments)[0].items():
                if name in mutated:
                    _fix_offset(tensor)

        self._register(overload, kernel, fake, autograd)
        return overload
