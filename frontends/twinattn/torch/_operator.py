"""Turns an `Op` into `torch.ops.twinattn` ops, with fake implementations, autograd and `vmap`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from twinattn._ops.op import PARTS, Numbers, Op
from twinattn.torch._autograd import record, refuse_derivatives
from twinattn.torch._batching import run_mapped
from twinattn.torch._launch import DTYPES, Tensors, launch
from twinattn.torch._sharding import add_sharding_rule, register_sharding_rules

LIBRARY = torch.library.Library("twinattn", "FRAGMENT")

_SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float"}
_ORDINARY = (Tensor, torch.nn.Parameter)

is_compiling = torch.compiler.is_compiling
_transforms_active = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_is_tracing = torch._C._is_tracing
_has_storage = torch._C._has_storage


def is_plain(tensors: Iterable[Tensor]) -> bool:
    """Whether nothing would notice if a call skipped the dispatcher, which costs more than a small kernel."""
    if is_compiling() or _transforms_active() or _dispatch_modes() or _function_modes() or _is_tracing():
        return False
    for tensor in tensors:
        if type(tensor) not in _ORDINARY or not _has_storage(tensor) or tensor.is_neg():
            return False
    if forward_ad._current_level >= 0 or profiler._is_profiler_enabled:
        return False
    return tensor.is_cuda or tensor.is_cpu


class Operator:
    """Defines `torch.ops.twinattn.<name>`. Calling this object takes the cheapest route that is right.

    An op that mutates nothing takes `wanted`, the names of the results to return. One that fills its
    arguments gets a twin, `<name>_functional`, which is what `torch.func` and `create_graph` see.
    """

    def __init__(self, op: Op) -> None:
        self.op = op
        self.native = op.native or op.name
        self.backward = Operator(op.backward) if op.backward else None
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
        return not (distributed or _transforms_active() or self.needs_graph(tensors))

    def needs_graph(self, tensors: Tensors) -> bool:
        if torch.is_grad_enabled():
            for name, tensor in tensors.items():
                if tensor.requires_grad and self.op.differentiates(name):
                    return True
        return False

    def allocate(self, tensors: Tensors, numbers: Numbers, wanted: Sequence[str]) -> Tensors:
        lead, described = tensors[self.op.inputs[0]], self.op.describe(tensors, numbers)
        return {name: lead.new_empty(described[name][0], dtype=DTYPES[described[name][1]]) for name in wanted}

    def run(self, tensors: Tensors, numbers: Numbers, wanted: Sequence[str]) -> Tensors:
        """Straight to the kernel."""
        results = self.allocate(tensors, numbers, wanted)
        self._launch(tensors | results, numbers)
        if self.op.updates:
            torch.autograd.graph.increment_version([tensors[name] for name in self.op.updates])
        return results

    def dispatch(self, tensors: Tensors, numbers: Numbers, wanted: Sequence[str]) -> Tensors:
        """Through the functional op."""
        results = self.functional(**tensors, **numbers, wanted=" ".join(wanted))
        return dict(zip(wanted, results, strict=True))

    def parse(self, overload: Any, arguments: Sequence[Any]) -> tuple[Tensors, Numbers, tuple[str, ...]]:
        """Names the positional arguments that the dispatcher hands to a kernel."""
        tensors, numbers, wanted = {}, {}, self.op.results if overload is self.functional else ()
        for parameter, value in zip(overload._schema.arguments, arguments, strict=False):
            if isinstance(value, Tensor):
                tensors[parameter.name] = value
            elif isinstance(value, str):
                wanted = tuple(value.split())
                if not set(wanted) <= set(self.op.results):
                    raise ValueError(f"{self.op.name}: wanted must be among {self.op.results}, got {value!r}")
            elif value is not None:
                numbers[parameter.name] = value
        return tensors, numbers, wanted

    def _renamed(self, tensors: Tensors, numbers: Numbers) -> Tensors:
        """Slices inside the op, because with symbolic sizes Inductor loses mutated views' offsets."""
        native = {}
        for name, tensor in tensors.items():
            parts = self.op.native_names.get(name, (name,))
            if len(parts) == 1:
                native[parts[0]] = tensor
                continue
            axis = self.op.axes(tensors, numbers)[name].index(PARTS)
            if axis >= tensor.ndim or tensor.shape[axis] != len(parts):
                raise ValueError(
                    f"{self.op.name}: {name} must have size {len(parts)} on axis {axis}, "
                    f"got shape {tuple(tensor.shape)}"
                )
            native.update(zip(parts, tensor.unbind(axis), strict=True))
        return native

    def _launch(self, tensors: Tensors, numbers: Numbers) -> None:
        if "deterministic" in self.op.numbers and torch.are_deterministic_algorithms_enabled():
            numbers = {**numbers, "deterministic": True}
        if self.op.native_names:
            tensors = self._renamed(tensors, numbers)
        launch(self.native, tensors, self.op.native_numbers(numbers))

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
        return getattr(torch.ops.twinattn, name).default

    def _register(self, overload: Any, kernel: Any, fake: Any, autograd: Any) -> None:
        def mapped(info: Any, axes: Sequence[int | None], *arguments: Any) -> Any:
            names = [parameter.name for parameter in overload._schema.arguments]
            mapped_axes = {name: axis for name, axis in zip(names, axes, strict=False) if axis is not None}
            return run_mapped(self, overload, info.batch_size, mapped_axes, *self.parse(overload, arguments))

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
            with torch._C._AutoDispatchBelowAutograd():
                return self.dispatch(tensors, numbers, wanted)

        def autograd(*arguments: Any) -> list[Tensor]:
            register_sharding_rules()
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
            tensors, numbers, _ = self.parse(overload, arguments)
            self._launch(tensors, numbers)
            torch.autograd.graph.increment_version([tensors[name] for name in mutated if name in tensors])

        def autograd(*arguments: Any) -> None:
            register_sharding_rules()
            refuse_derivatives(self.op, self.parse(overload, arguments)[0], reverse=True)
            with torch._C._AutoDispatchBelowAutograd():
                overload(*arguments)

        self._register(overload, kernel, lambda *arguments: None, autograd)
        return overload
