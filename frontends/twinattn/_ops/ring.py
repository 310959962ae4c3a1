"""Ring attention: every device keeps its queries, while the keys and values travel round the devices."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, TypeVar

from twinattn._ops.checks import accumulator_of, dtype_of
from twinattn._ops.op import Array, Arrays, Numbers

State = TypeVar("State")
Block = tuple[Array, ...]

ALL = slice(None)


def _tokens(array: Array, tokens: slice) -> Array:
    return array if tokens == ALL else array[:, tokens]


def _maximum_and_log_sum(stats: Array) -> Block:
    return stats[..., 0].swapaxes(1, 2), stats[..., 1].swapaxes(1, 2)


def lse_of(stats: Array) -> Array:
    maximum, log_sum = _maximum_and_log_sum(stats)
    return maximum + log_sum


@dataclass
class Ring(ABC):
    """One device's part. At step s it holds the keys of device `rank - s`, and is receiving the next ones.

    Partial results are summed in the accumulator type, so that a longer ring adds no rounding of the totals.
    Each row's maximum is kept apart from the log of its sum, which a huge maximum would swallow.
    """

    xp: ClassVar[Any]  # the framework's array functions
    rank: Any  # may be traced
    size: int
    zigzag: bool
    numbers: Numbers  # the attention op's, for the device's own keys

    @abstractmethod
    def send(self, block: Block) -> Callable[[], Block]:
        """Starts passing `block` to the next device. The result waits for the previous device's."""

    @abstractmethod
    def loop(self, start: int, stop: int, body: Callable[[Any, State], State], state: State) -> State: ...

    @abstractmethod
    def either(
        self, condition: Any, if_true: Callable[[], State], if_false: Callable[[], State]
    ) -> State: ...

    @abstractmethod
    def attend(self, arrays: Arrays, numbers: Numbers) -> Block:
        """The forward op's output and row statistics."""

    @abstractmethod
    def differentiate(self, arrays: Arrays, numbers: Numbers) -> Block:
        """The backward op's dq, dk and dv."""

    @abstractmethod
    def merge(self, outs: list[Array], lses: list[Array]) -> Block:
        """`merge_attention` in the first output's type, which may be the wider."""

    @abstractmethod
    def cast(self, array: Array, dtype: str) -> Array: ...

    @abstractmethod
    def put(self, total: Array, tokens: slice, part: Array) -> Array:
        """Like `add`, this may write `total` in place."""

    @abstractmethod
    def add(self, total: Array, tokens: slice, part: Array) -> Array: ...

    @abstractmethod
    def pad(self, part: Array, length: int) -> Array:
        """The first tokens of `length`, in the form that `either` and `add` need. The rest count as 0."""

    def _visit(
        self, step: Any, length: int, visit: Callable[[slice, slice], State], skip: Callable[[], State]
    ) -> State:
        """Calls `visit` on the queries and the keys of another device that see each other, all or none."""
        if not self.numbers.get("causal"):
            return visit(ALL, ALL)
        from_earlier = step <= self.rank
        if not self.zigzag:
            return self.either(from_earlier, partial(visit, ALL, ALL), skip)
        # An earlier device's chunks lie before and after both of ours, and a later one's between them.
        first, second = slice(length // 2), slice(length // 2, None)
        return self.either(from_earlier, partial(visit, ALL, first), partial(visit, second, ALL))

    def _unmasked(self) -> Numbers:
        return {name: value for name, value in self.numbers.items() if name != "causal"}

    def start_totals(self, out: Array, stats: Array) -> Block:
        """Returns (out, maximum, log_sum). The maximum is finite, and an empty row's log_sum is -inf."""
        maximum, log_sum = _maximum_and_log_sum(stats)
        finite = maximum.clip(self.xp.finfo(maximum.dtype).min)
        return self.cast(out, accumulator_of(out)), finite, maximum - finite + log_sum

    def finish_totals(self, totals: Block, dtype: str) -> Block:
        """Undoes `start_totals`."""
        out, maximum, log_sum = totals
        empty = log_sum == -self.xp.inf
        pair = self.xp.where(empty, log_sum, maximum), self.xp.where(empty, 0, log_sum)
        return self.cast(out, dtype), self.xp.stack([half.swapaxes(1, 2) for half in pair], -1)

    def forward_step(self, step: Any, q: Array, keys: Block, totals: Block) -> Block:
        """Merges another device's (k, v) into the totals."""

        def visit(rows: slice, columns: slice) -> Block:
            k, v = (_tokens(array, columns) for array in keys)
            out, stats = self.attend({"q": _tokens(q, rows), "k": k, "v": v}, self._unmasked())
            maximum, log_sum = _maximum_and_log_sum(stats)
            old_out, old_maximum, old_log_sum = (_tokens(total, rows) for total in totals)
            joint = self.xp.maximum(old_maximum, maximum)
            out, log_sum = self.merge(
                [old_out, out], [old_maximum - joint + old_log_sum, maximum - joint + log_sum]
            )
            merged = out, joint, log_sum
            if rows == ALL:
                return merged
            return tuple(self.put(total, rows, part) for total, part in zip(totals, merged, strict=True))

        return self._visit(step, q.shape[1], visit, lambda: totals)

    def forward(self, q: Array, k: Array, v: Array) -> Block:
        """Returns (out, stats)."""
        if self.size == 1:
            return self.attend({"q": q, "k": k, "v": v}, self.numbers)

        def middle(step: Any, state: tuple[Block, Block]) -> tuple[Block, Block]:
            keys, totals = state
            arrival = self.send(keys)
            totals = self.forward_step(step, q, keys, totals)
            return arrival(), totals

        def first() -> tuple[Block, Block]:
            arrival = self.send((k, v))
            totals = self.start_totals(*self.attend({"q": q, "k": k, "v": v}, self.numbers))
            return arrival(), totals

        totals = self.forward_step(self.size - 1, q, *self.loop(1, self.size - 1, middle, first()))
        return self.finish_totals(totals, dtype_of(q))

    def backward_step(self, step: Any, rows_of: Arrays, keys: Block, dq: Array) -> Block:
        """Returns dq with this step's terms added, then this device's terms of the keys' dk and dv.

        Given the whole sequence's output and statistics, the backward op computes just these keys' share.
        """

        def visit(rows: slice, columns: slice) -> Block:
            arrays = {name: _tokens(array, rows) for name, array in rows_of.items() if name != "stats"}
            arrays["stats"] = rows_of["stats"][:, :, rows]
            arrays["k"], arrays["v"] = (_tokens(array, columns) for array in keys)
            dq_terms, *terms = self.differentiate(arrays, self._unmasked())
            return self.add(dq, rows, dq_terms), *(self.pad(part, keys[0].shape[1]) for part in terms)

        def skip() -> Block:
            return dq, *(self.pad(array[:, :0], array.shape[1]) for array in keys)

        return self._visit(step, dq.shape[1], visit, skip)

    def backward(
        self, q: Array, k: Array, v: Array, out: Array, stats: Array, dout: Array, dlse: Array
    ) -> Block:
        """Returns (dq, dk, dv). The keys travel again, and their gradients follow one step behind."""
        rows_of = {"q": q, "out": out, "stats": stats, "dout": dout, "dlse": dlse}
        if self.size == 1:
            return self.differentiate(rows_of | {"k": k, "v": v}, self.numbers)

        def advance(step: Any, state: tuple[Block, Block], last: bool = False) -> tuple[Block, Block]:
            keys, (dq, dk, dv) = state
            arrival = self.send((dk, dv) if last else (dk, dv, *keys))
            dq, dk_terms, dv_terms = self.backward_step(step, rows_of, keys, dq)
            dk, dv, *following = arrival()
            return tuple(following), (dq, self.add(dk, ALL, dk_terms), self.add(dv, ALL, dv_terms))

        def first() -> tuple[Block, Block]:
            arrival = self.send((k, v))
            own = self.differentiate(rows_of | {"k": k, "v": v}, self.numbers)
            return arrival(), tuple(self.cast(gradient, accumulator_of(q)) for gradient in own)

        _, totals = advance(self.size - 1, self.loop(1, self.size - 1, advance, first()), last=True)
        dq, dk, dv = (self.cast(total, dtype_of(q)) for total in totals)
        return dq, *self.send((dk, dv))()
