"""Runs every family of GPU kernel once, on ragged shapes and bad indices, for a memory checker to watch:

    compute-sanitizer --error-exitcode 1 python -m tests.conformance.sanitize [BACKEND ...]

The conformance suite judges the values. This exits with 1 if a call raises.
"""

import itertools
import os
import sys

# One allocation for each tensor, so that a stray access cannot land inside PyTorch's pool.
os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
os.environ.pop("TWINATTN_CHECK", None)

import numpy as np

from tests.conformance.test_schedules import KINDS, prefill
from tests.support import cases, frontends
from tests.support.cases import BUCKETS, EVERYTHING, Shape, integers, replaced
from tests.support.dtypes import BFLOAT16, FLOAT8, FLOAT32
from tests.support.packed import NO_PAGE, cache_case, varlen_case
from tests.support.served import serves_case
from tests.support.sparse import Pattern, draw_block_mask, sparse_case
from tests.support.targets import TYPES_SERVED, Target, device_of, why_unavailable

SHAPE = Shape(2, 139, 397, 2, 1, 64)


def attention_calls(target):
    """Yields (function, label, case)."""
    dtype = target.dtype
    for head_size, value_size in [*BUCKETS, (59, 33)]:
        shape = SHAPE._replace(head_size=head_size, value_size=value_size)
        for features in ("plain", "causal+deterministic", EVERYTHING):
            yield "attention", f"{shape} {features}", cases.make(shape, dtype, features)
        for features in ("bias_rank2", "bias+causal+deterministic"):
            yield (
                "attention",
                f"{shape} aligned {features}",
                cases.make(shape._replace(keys=392), dtype, features),
            )
        for page_size, queries in ((None, 1), (3, 70), (16, 2)):
            case, _ = cache_case(
                shape._replace(queries=queries), dtype, [131, 0], "sinks", page_size=page_size
            )
            yield "attention_with_cache", f"{shape} pages of {page_size}", case

    packed, _ = varlen_case(SHAPE, dtype, [131, 0, 7], [70, 9, 133], "causal+dropout+sinks", spare=3)
    yield "attention_varlen", "uneven", packed
    grouped, _ = varlen_case(SHAPE._replace(heads=5), dtype, [131, 7], [70, 133], "causal", spare=900)
    yield "attention_varlen", "a group in parts", grouped
    yield "attention", "summed bias", cases.make(SHAPE, dtype, "bias_of_keys+deterministic")
    split, _ = cache_case(SHAPE._replace(queries=1), dtype, [5001, 9], "softcap", page_size=16)
    yield "attention_with_cache", "split", split
    mixed, _ = cache_case(SHAPE, dtype, [300, 9, 0], page_size=16, q_lengths=[131, 1, 0], kv_starts=[5, 0, 0])
    yield "attention_with_cache", "prefill and decode", mixed
    if target.on_gpu:
        yield "attention", "bad length", cases.make(SHAPE, dtype) | {"kv_lengths": integers([10**6, -1])}
        yield "attention_varlen", "bad boundary", packed | {"cu_seqlens_q": integers([0, 10**6, -4, 138])}
        yield (
            "attention_with_cache",
            "bad page",
            split | {"page_table": replaced(split["page_table"], (0, 5), -1)},
        )


def schedule_calls(target):
    """Yields (function, label, case) for the schedules that small, square shapes do not reach."""
    dtype = target.dtype
    for kind, (shape, _) in KINDS.items():
        for features in ("plain", "causal+kv_lengths+deterministic", "mask+bias_of_keys+sinks+dropout"):
            yield "attention", f"{kind} {features}", cases.make(shape, dtype, features)
        bad = {"kv_lengths": integers([10**6] + [5] * (shape.batch - 1))}
        if target.on_gpu:
            yield "attention", f"{kind} bad length", cases.make(shape, dtype) | bad
    for head_size in (16, 32, 72, 80, 160, 192, 224):
        for queries, keys in ((139, 397), (33, 33), (2, 700)):
            shape = SHAPE._replace(queries=queries, keys=keys, head_size=head_size)
            yield "attention", shape, cases.make(shape, dtype, "causal")
    yield "attention", "grouped rows", cases.make(Shape(2, 20, 150, 14, 2, 32), dtype, "q_lengths")
    yield "attention", "padded step", cases.make(Shape(2, 1, 1001, 4, 1, 56), dtype, "mask_of_keys")
    yield "attention", "short steps", cases.make(Shape(2, 127, 701, 2, 1, 104), dtype)
    yield "attention", "few key tiles", cases.make(Shape(1, 2100, 130, 1, 1, 64), dtype)
    if target.frontend.device != "cpu":  # too large for the emulator
        yield "attention", "kept dq", cases.make(Shape(71, 130, 390, 4, 2, 24), dtype)
        yield "attention", "exact rows", cases.make(Shape(66, 9, 300, 26, 2, 136), dtype, "causal")
        yield "attention", "lone slabs", cases.make(Shape(150, 11, 230, 8, 2, 184), dtype)
        yield "attention", "stored dS", cases.make(Shape(23, 100, 530, 6, 3, 200), dtype)
        yield "attention", "paired wide blocks", cases.make(Shape(1, 1100, 200, 16, 2, 512), dtype, "causal")
    for tokens in (49, 72):
        yield "attention", "shared bias", cases.make(Shape(67, tokens, tokens, 2, 2, 32), dtype, "bias_rank2")

    lengths = np.arange(1201) % 7
    short, _ = varlen_case(SHAPE._replace(head_size=16), dtype, lengths, lengths, "causal", spare=3)
    yield "attention_varlen", "short sequences", short
    yield "attention_varlen", "split", varlen_case(SHAPE, dtype, [1, 0, 5], [3001, 40, 2200], spare=2)[0]
    sparse, _ = varlen_case(SHAPE, dtype, [200, 3], [260, 140], "causal", spare=900)
    sparse |= {name: np.repeat(sparse[name], [9, 101, 401]) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    yield "attention_varlen", "empty sequences", sparse
    for packed, page_size in itertools.product((False, True), (8, 48, 256)):
        case, _ = prefill(target, "sinks", page_size, packed)
        yield "attention_with_cache", f"prefill in pages of {page_size}", case
        if target.on_gpu:
            bad = {"page_table": replaced(case["page_table"], (0, 1), NO_PAGE)}
            yield "attention_with_cache", f"prefill with a bad page of {page_size}", case | bad
    if target.on_gpu:
        bad = {"cu_seqlens_q": replaced(short["cu_seqlens_q"], [5, 600], [10**6, 0])}
        yield "attention_varlen", "bad boundaries among short sequences", short | bad


def wide_calls(target):
    for head_size, value_size in ((257, 300), (512, 512), (576, 512), (1024, 1001)):
        shape = Shape(2, 70, 133, 2, 1, head_size, value_size)
        for features in ("plain", "causal+deterministic", EVERYTHING):
            yield "attention", f"{shape} {features}", cases.make(shape, target.dtype, features)


def cache_kinds(queries):
    """Each kind of cache call, as keywords of `cache_case`."""
    fp8 = {"scales": {"k_scale": np.float32([0.02])}}
    return {
        "latent": {"latent": True},
        "FP8 cache": fp8,
        "latent FP8": fp8 | {"latent": True},
        "draft_mask": {"draft_mask": np.tri(queries, dtype=bool)[None]},
        "batch_invariance": {"deterministic": True},
        "indices": {"pattern": Pattern(70)},
        "indices latent FP8": fp8 | {"pattern": Pattern(3, 24), "latent": True},
    }


def cache_calls(target):
    sizes = itertools.product(((59, 33), (128, 128), (576, 512)), ((None, 1), (3, 70), (64, 2)))
    for (head_size, value_size), (page_size, queries) in sizes:
        shape = Shape(2, queries, 0, 5, 1, head_size, value_size)
        for kind, options in cache_kinds(queries).items():
            case, _ = cache_case(shape, target.dtype, [1031, 0, 9], page_size=page_size, **options)
            yield "attention_with_cache", f"{shape} {kind}", case
            if target.on_gpu and page_size:
                bad = {"page_table": replaced(case["page_table"], 0, NO_PAGE)}
                yield "attention_with_cache", f"{shape} {kind}, bad pages", case | bad


def sparse_calls(target):
    for head_size, value_size in ((59, 33), (128, 128), (256, 256), (576, 512)):
        shape = SHAPE._replace(head_size=head_size, value_size=value_size)
        for size in (128, (16, 48)):
            case = cases.make(shape, target.dtype, "causal") | draw_block_mask(shape, size)
            yield "attention", f"{shape} blocks of {size}", case
        for pattern, latent in ((Pattern(70), True), (Pattern(3, 64), False)):
            case, _ = sparse_case(shape, target.dtype, pattern, "causal+sinks", latent=latent)
            yield "sparse_attention", f"{shape} {pattern}", case
            if target.on_gpu:
                bad = {"indices": replaced(case["indices"], np.s_[..., :3], [-2, shape.keys, 2**31 - 1])}
                yield "sparse_attention", f"{shape} {pattern}, bad indices", case | bad
    swept, _ = sparse_case(SHAPE._replace(queries=601), target.dtype, Pattern(3, 64), "causal")
    yield "sparse_attention", "many queries", swept


def other_calls(target):
    """Yields (function, label, arguments, the arguments to differentiate)."""
    dtype, cu_seqlens = target.dtype, integers([0, 3, 3, 8])

    def merge_with_itself(out, lse):
        return target.frontend.api.merge_attention([out] * 3, [lse] * 3)

    def append_keys(**arguments):
        return target.frontend.api.append_to_cache(**arguments)[0]

    for size in (59, 64):
        cache, new = np.ones((5, 3, 2, size), dtype), np.ones((3, 4, 2, size), dtype)
        table = integers([[0, 1], [2, 3], [4, 10**6]])
        arguments = {"k_cache": cache, "v_cache": cache, "k": new, "v": new, "page_table": table}
        starts = integers([2, 3, 0] if target.on_gpu else [2, 0, -1])
        yield "append_to_cache", size, arguments | {"starts": starts}, ()
        latent = {"k_cache": cache.astype(FLOAT8), "v_cache": None, "v": None, "k_scale": np.float32([1, 3])}
        yield append_keys, size, arguments | {"starts": starts} | latent, ()
        yield (
            "thd_to_bshd",
            size,
            {"x": np.ones((9, 2, size), dtype), "cu_seqlens": cu_seqlens, "max_seqlen": 5},
            "x",
        )
        part = {"out": new, "lse": np.ones(new.shape[:-1], FLOAT32)}
        yield merge_with_itself, size, part, ("out", "lse")
    for length in (7, 128, 1000, 4099, 32768, 131075, 600_001):
        x = np.ones((3, length), dtype)
        yield "softmax", length, {"x": x}, "x"
        yield "softmax", f"{length} masked", {"x": x, "mask": x > 0, "causal": True}, "x"


def attempt(label, call, *arguments):
    try:
        call(*arguments)
    except Exception as error:
        print(f"FAILED {label}: {error!r:.300}", flush=True)
        return False
    return True


def differentiate(frontend, function, arguments, wrt):
    results, _ = frontend.vjp(function, arguments)
    if wrt:
        frontend.vjp(function, arguments, results, wrt)


def main(backends):
    outcomes = []
    for backend in backends:
        if reason := why_unavailable(backend):
            sys.exit(reason)
        for dtype in (dtype for dtype in (BFLOAT16, FLOAT32) if dtype in TYPES_SERVED[backend]):
            target = Target(frontends.load("torch", device_of(backend)), backend, dtype)
            families = attention_calls, schedule_calls, wide_calls, cache_calls, sparse_calls
            for function, label, case in itertools.chain(*(calls(target) for calls in families)):
                if not serves_case(backend, case):
                    continue
                outcomes.append(attempt(f"{backend} {dtype} {function} {label}", target.run, case, function))
            for function, label, arguments, wrt in other_calls(target) if backend != "hopper" else ():
                label = f"{backend} {dtype} {function} {label}"
                outcomes.append(attempt(label, differentiate, target.frontend, function, arguments, wrt))
            print(f"{backend} {dtype}: {sum(outcomes)} of {len(outcomes)} calls so far have run", flush=True)
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main(
        sys.argv[1:] or [name for name in ("hopper", "portable") if not why_unavailable(name)] or ["portable"]
    )
