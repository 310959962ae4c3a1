"""Turns an `Op` into `torch.ops.twinattn` ops, with fake implementations, autograd and `vmap`."""

import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling

from twinattn import _native
from twinattn._ops.derivatives import Rule, ops_up_to, rule_of
from twinattn._ops.op import Numbers, Op
from twinattn.torch import _private
from twinattn.torch._autograd import (
    DUAL_LEVEL,
    Node,
    record,
    record_around_op,
    record_in_kernel,
    refuse_gradients,
    split_duals,
)
from twinattn.torch._batching import mapped_levels, run_looped, run_mapped
from twinattn.torch._eager import ORDINARY_TYPES, is_lazy, is_observed
from twinattn.torch._framework import TorchFramework
from twinattn.torch._launch import Launcher, Names, Tensors
from twinattn.torch._onnx import lowered_for_onnx
from twinattn.torch._overloads import LIBRARY, Overload
from twinattn.torch._private import forward_mode_active, tangents_possible, transforms_active
from twinattn.torch._sharding import add_sharding_rule, register_sharding_rules

_operators: dict[Op, "Operator"] = {}
_defining = threading.Lock()


def operator_of(op: Op) -> "Operator":
    """The one that defined `op`. The ops of higher derivatives are defined when they are first needed."""
    if op not in _operators:
        with _defining:
            if op not in _operators:
                Operator(op)
    return _operators[op]


def define_derivative_ops() -> None:
    """A saved program, or a graph from the compiler's cache, names its ops before any rule has run."""
    for op in ops_up_to(3):
        operator_of(op)


def _own_memory(tensor: Tensor) -> Tensor:
    whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return (
        tensor.view(-1).view(tensor.shape).detach()
        if whole
        else tensor.clone(memory_format=torch.contiguous_format)
    )


_FRAMEWORK, _KERNEL_FRAMEWORK = TorchFramework(operator_of), TorchFramework(operator_of, differentiable=False)


class Operator(Launcher):
    """Defines `torch.ops.twinattn.<name>`. Calling this object takes the cheapest route that is right.

    An op that mutates nothing takes `wanted`, the names of the results to return. One that fills its
    arguments gets a twin, `<name>_functional`, which is what `torch.func` and `create_graph` see.
    With `sharing`, the ops are that operator's, and this one differs only where it skips the dispatcher.
    """

    def __init__(self, op: Op, sharing: "Operator | None" = None) -> None:
        super().__init__(op)
        self.rule = rule_of(op)
        inputs = op.inputs + op.optional_inputs
        self.variables = frozenset(self.rule.variables if self.rule else filter(op.differentiates, inputs))
        self.nodes: dict[tuple[Names, Names], Node] = {}
        self.backward: Operator | None = None
        if op.backward:
            self.backward = type(self)(op.backward, sharing and sharing.backward)
        self.sibling: Operator | None = None
        if op.sibling:
            self.sibling = type(self)(op.sibling, sharing and sharing.sibling)
        self.mutating: Any = None
        self.functional: Any = None
        if sharing:
            self.mutating, self.functional = sharing.mutating, sharing.functional
            return
        if self.written:
            self.mutating = self._define(op.name, self.written)
        if not op.updates:
            self.functional = self._define(op.name + ("_functional" if op.fills_arguments else ""))
        _operators[op] = self

    def __call__(self, tensors: Tensors, numbers: Numbers, wanted: Names | None = None) -> Tensors:
        if self.sibling is not None and self.sibling.op.suits(tensors):
            return self.sibling(tensors, numbers, wanted)
        wanted = self.op.results if wanted is None else wanted
        results = None if is_observed() else self.run_directly(tensors, numbers, wanted)
        return self.dispatch(tensors, numbers, wanted) if results is None else results

    def run_directly(self, tensors: Tensors, numbers: Numbers, wanted: Names) -> Tensors | None:
        """For a call that nothing observes. Returns None if its tensors need the dispatcher all the same."""
        if not _native.all_of_types(tensors, ORDINARY_TYPES):
            return None
        try:
            if torch.is_grad_enabled() and self.needs_graph(tensors):
                recorded = record(self.node(tensors, wanted), self.run, tensors, numbers)
                return {name: recorded[place] for place, name in enumerate(wanted)}
            return self.run(tensors, numbers, wanted)
        except RuntimeError:
            if any(map(is_lazy, tensors.values())):
                return None
            raise

    def run(self, tensors: Tensors, numbers: Numbers, wanted: Names) -> Tensors:
        if self.op.compute is None:
            results = self.empty_results(tensors, numbers, wanted) if wanted else {}
            self.launch(tensors, results, numbers)
            return results
        for name, tensor in tensors.items():
            _native.describe(f"{self.op.name}: {name}", tensor)  # raises if it is lazy or has no memory
        with torch.no_grad(), torch.autocast(tensors[self.lead].device.type, enabled=False):
            found = self.op.compute(_KERNEL_FRAMEWORK, tensors, numbers, wanted)
            # A result is neither a view nor laid out in another way, as the fake kernel promises.
            return {name: _own_memory(found[name]) for name in wanted}

    def dispatch(self, tensors: Tensors, numbers: Numbers, wanted: Names) -> Tensors:
        if not is_compiling():
            register_sharding_rules()
        if self.op.updates:
            return self.mutating(tensors, numbers)
        if self.mutating is not None and self._may_fill(tensors):
            results = self.allocate(tensors, numbers, wanted)
            self.mutating(tensors | results, numbers)
            return results
        if _private.SingleLevelFunction is None and transforms_active() and not forward_mode_active():
            return record_around_op(
                self.node(tensors, wanted), self.functional, self.dispatch, tensors, numbers
            )
        return self.functional(tensors, numbers, wanted)

    def needs_graph(self, tensors: Tensors) -> bool:
        if torch.is_grad_enabled():
            for name, tensor in tensors.items():
                if tensor.requires_grad and name in self.variables:
                    return True
        return False

    def node(self, tensors: Tensors, wanted: Names) -> Node:
        key = tuple(tensors), wanted
        return self.nodes.get(key) or self.nodes.setdefault(
            key, Node(_FRAMEWORK, self.op, self.backward, *key)
        )

    def _may_fill(self, tensors: Tensors) -> bool:
        """Otherwise the results' batching, history or placements are for the functional op to decide."""
        if transforms_active() or self.needs_graph(tensors):
            return False
        if not is_dynamo_compiling() and any(type(t) is Tensor and is_lazy(t) for t in tensors.values()):
            return False
        return not any(hasattr(tensor, "placements") for tensor in tensors.values())

    def _define(self, name: str, written: Names = ()) -> Overload:
        overload = Overload(self.op, name, written)
        # After a graph break Dynamo would otherwise try to trace the kernels themselves.
        kernel = _private.disable_dynamo(partial(self._kernel, overload))
        autograd = _private.disable_dynamo(
            lowered_for_onnx(overload, partial(self._autograd_kernel, overload))
        )
        LIBRARY.impl(name, kernel, "CPU")
        LIBRARY.impl(name, kernel, "CUDA")
        LIBRARY.impl(name, autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(overload.function, partial(self._fake_kernel, overload), lib=LIBRARY)
        torch.library.register_vmap(overload.function, partial(run_mapped, overload), lib=LIBRARY)
        if not written:
            LIBRARY.impl(name, partial(run_looped, overload), "Batched")
        add_sharding_rule(overload)
        return overload

    def _kernel(self, overload: Overload, *arguments: Any) -> list[Tensor] | None:
        tensors, numbers, wanted = overload.parse(arguments)
        if self.op.fills_arguments and overload.written:
            for name, other in _native.overlapping(tensors, overload.written):
                raise ValueError(
                    f"{self.op.name}: {name} is written, so it must not share memory with {other}"
                )
        return overload.returned(self.run(tensors, numbers, wanted))

    def _fake_kernel(self, overload: Overload, *arguments: Any) -> list[Tensor] | None:
        tensors, numbers, wanted = overload.parse(arguments)
        for name in overload.written:
            if name in tensors:
                _private.fix_offset(tensors[name])
        return overload.returned(self.allocate(tensors, numbers, wanted) if wanted else {})

    def _autograd_kernel(self, overload: Overload, keyset: Any, *arguments: Any) -> list[Tensor] | None:
        register_sharding_rules()
        below_autograd = partial(overload.function.redispatch, keyset.remove(keyset.highestPriorityTypeId()))
        may_be_dual = tangents_possible(traced=type(arguments[0]) not in ORDINARY_TYPES)
        if overload.written:
            # Looking for tangents adds nodes to a trace, which Inductor refuses around a mutating op.
            # A graph with a dual level of its own was checked while Dynamo traced it.
            may_be_dual = forward_mode_active() or transforms_active()
        if not (may_be_dual or torch.is_grad_enabled()):
            return below_autograd(*arguments)
        tensors, numbers, wanted = overload.parse(arguments)
        if may_be_dual:
            primals, tangents = split_duals(tensors)
            if tangents and (overload.written or self.rule is None):
                name = next(iter(tangents))
                raise NotImplementedError(
                    f"{self.op.name}: has no forward-mode derivative, but {name} has a tangent"
                )
            # A node must save the duals themselves, or its backward pass would lose their tangents.
            if tangents and not self.needs_graph(tensors):
                return self._run_on_duals(primals, tangents, numbers, wanted)
        if overload.written:
            refuse_gradients(self.op, tensors)
        if overload.written or not self.needs_graph(tensors):
            return below_autograd(*arguments)

        def run(tensors: Tensors, numbers: Numbers, wanted: Names) -> Tensors:
            return dict(
                zip(wanted, below_autograd(**tensors, **numbers, wanted=" ".join(wanted)), strict=True)
            )

        return list(record_in_kernel(self.node(tensors, wanted), run, tensors, numbers))

    def _run_on_duals(
        self, primals: Tensors, tangents: Tensors, numbers: Numbers, wanted: Names
    ) -> list[Tensor]:
        """In ordinary calls, which every outer transform can differentiate."""
        assert self.rule
        tangents = {name: tangent for name, tangent in tangents.items() if name in self.variables}
        # One op for both would map the results too, and compute them once for each tangent.
        levels = max(map(mapped_levels, tangents.values()), default=0)
        apart = levels > 0 and levels > max(map(mapped_levels, primals.values()))
        jvp = partial(Rule.jvp, self.rule) if apart else self.rule.jvp
        results, found = jvp(_FRAMEWORK, primals, numbers, tangents, wanted)
        for name, tangent in found.items():
            results[name] = forward_ad.make_dual(results[name], tangent, level=DUAL_LEVEL)
        return [results[name] for name in wanted]
