"""The GPU kernels' own source, run on the host at both warp widths, against the float64 reference.

This is a sample that fits CI. `python -m tests.emulator.conformance` runs the whole conformance suite.
"""

import numpy as np
import pytest

from tests.conformance import test_append as append
from tests.conformance import test_block_mask as block_mask
from tests.conformance import test_cache as cache
from tests.conformance import test_draft as draft
from tests.conformance import test_fp8 as fp8
from tests.conformance import test_invariance as invariance
from tests.conformance import test_merge as merge
from tests.conformance import test_numbers as numbers
from tests.conformance import test_quantized_cache as quantized_cache
from tests.conformance import test_quantizing_append as quantizing_append
from tests.conformance import test_schedules as schedules
from tests.conformance import test_varlen as varlen
from tests.emulator import device
from tests.ops.softmax import test_layouts as layouts
from tests.ops.softmax import test_softmax as softmax
from tests.support.accuracy import assert_accurate
from tests.support.cases import EVERYTHING, integers, without
from tests.support.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.support.packed import varlen_case
from tests.support.schedules import scheduled

# The first test on each width compiles the kernels.
pytestmark = pytest.mark.slow

# Two ragged tiles or more on each axis, in every tiling.
SMALL = {"batch": 1, "queries": 133, "keys": 150, "heads": 2, "kv_heads": 1}


def on(dtypes=(FLOAT16,), gpus=("sm_80", "gfx942")):
    targets = [pytest.param((gpu, dtype), id=f"{gpu}-{dtype}") for gpu in gpus for dtype in dtypes]
    return pytest.mark.parametrize("target", targets, indirect=True)


def small(target, features, **sizes):
    return target.case(features, **(SMALL | sizes))


@on([FLOAT16, FLOAT32])
@pytest.mark.parametrize(("head_size", "value_size"), [(59, 33), (128, 128), (192, 256)])
class TestEveryTiling:
    def test_causal(self, target, head_size, value_size):
        target.check(small(target, "causal", head_size=head_size, value_size=value_size))

    def test_every_feature_deterministically(self, target, head_size, value_size):
        features = EVERYTHING + "+deterministic"
        target.check(small(target, features, head_size=head_size, value_size=value_size))

    def test_cached(self, target, head_size, value_size):
        sizes = {"head_size": head_size, "value_size": value_size, "queries": 3}
        cache.check(target, "alibi+softcap+sinks", page_size=7, **sizes)


@on()
@pytest.mark.parametrize(("head_size", "value_size"), [(80, 96), (192, 128), (24, 136)])
def test_the_widths_that_only_plain_kernels_have(target, head_size, value_size):
    target.check(small(target, "causal", head_size=head_size, value_size=value_size))


@on([BFLOAT16])
@pytest.mark.parametrize("features", ["plain", EVERYTHING], ids=["plain", "everything"])
def test_bfloat16(target, features):
    target.check(small(target, features, batch=2))


@on(gpus=["gfx90a"])
class TestFlushedSubnormals:
    def test_weights(self, target):
        numbers.test_weights_below_the_smallest_normal_number(target)

    @pytest.mark.parametrize("name", numbers.SCALED_DOWN)
    def test_inputs(self, target, name):
        numbers.test_subnormal_inputs(target, name)

    def test_every_feature(self, target):
        target.check(small(target, EVERYTHING + "+deterministic"))

    def test_a_maximum_that_keeps_moving(self, target):
        numbers.test_a_row_maximum_that_keeps_moving(target, slope=0.02)

    def test_a_subnormal_neighbour_changes_no_bit(self, target):
        sequence = invariance.Sequence(target, tokens=40)
        sequence.q[::2] *= target.dtype.type(2**-15)
        sequence.check_chunks([20, 40], 1)


@on(gpus=["sm_86"])
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_99_kb_of_shared_memory_are_enough(target, head_size):
    target.check(small(target, "causal", head_size=head_size))


@on(gpus=["sm_86"])
def test_the_emulator_refuses_tiles_that_do_not_fit(target, monkeypatch):
    monkeypatch.setitem(device.GPUS, "sm_86", (32, 48))
    with device.emulating("sm_86"), pytest.raises(RuntimeError, match="more shared memory"):
        target.run(small(target, "plain", head_size=256))


@on()
@pytest.mark.parametrize(
    "features", ["mask_of_blocks+segments", "bias_of_keys+negative_offset", "bias_of_queries+window"]
)
def test_hidden_tiles_and_broadcast_biases(target, features):
    target.check(small(target, features, batch=2))


@on()
@pytest.mark.parametrize("features", ["causal+sinks", "dropout+deterministic"])
def test_packed_sequences(target, features):
    varlen.check(target, *varlen.uneven(target, features))


@on()
class TestSchedules:
    @pytest.mark.parametrize("features", ["plain", "mask+bias+alibi+sinks+dropout"])
    def test_grouped_rows_on_split_keys(self, target, features):
        case = target.case(features, batch=1, queries=5, keys=801, heads=3, kv_heads=1)
        with scheduled(target, "grouped_rows split_kv"):
            target.check(without(case, "dout", "dlse"))

    def test_grouped_rows_backward(self, target):
        schedules.test_the_backward_pass_groups_rows_too(target, "causal+mask_of_blocks+bias+dropout")

    def test_long_and_short_packed_sequences_take_different_tiles(self, target):
        schedules.test_508_empty_sequences(target, "causal", spare=3)

    def test_bias_parts(self, target):
        case = target.case("bias_rank2+kv_lengths", batch=7, queries=20, keys=20, heads=2, head_size=16)
        with scheduled(target, "bias_parts"):
            target.check(case)

    @pytest.mark.parametrize("scale", [0.3, -0.2])
    def test_a_scale_on_the_device(self, target, scale):
        case = small(target, "causal", queries=100, heads=1) | {"scale": scale}
        target.check(case, scale=np.array(scale, FLOAT32))


@on()
def test_more_packed_sequences_than_lanes_or_blocks(target):
    lengths = np.arange(300) % 8 // 6 * 3
    shape = target.shape(heads=1, kv_heads=1, head_size=8)
    varlen.check(target, *varlen_case(shape, target.dtype, lengths, lengths, "causal", 3))


@on()
def test_an_invalid_length_spoils_only_its_sequence(target, monkeypatch):
    monkeypatch.delenv("TWINATTN_CHECK", raising=False)
    case = small(target, "kv_lengths", batch=2, queries=20)
    sound = target.run(case)
    results = target.run(case | {"kv_lengths": integers([-1, case["kv_lengths"][1]])})
    for name, got in results.items():
        assert np.isnan(got[0]).all(), name
        np.testing.assert_array_equal(got[1], sound[name][1], name)


@on()
@pytest.mark.parametrize(
    "options",
    [
        {"lengths": [1500, 17, 0]},
        {"features": "window_left", "page_size": 16, "kv_starts": [201, 0, 0, 129, 3]},
        {"page_size": 16, "q_lengths": [70, 1, 0, 1, 33]},
    ],
    ids=["split", "windowed", "packed"],
)
def test_caches(target, options):
    case, expected = cache.make(target, heads=2, kv_heads=1, **options)
    assert_accurate(target.run_cached(case), expected)


@on()
def test_merging_few_and_many_splits(target):
    cache.test_caches_in_few_and_many_splits(target, heads=5, kv_heads=1)


@on(gpus=["sm_86", "gfx942"])
class TestWideHeads:
    def test_every_feature_in_two_slices(self, target):
        target.check(small(target, EVERYTHING, queries=20, keys=70, head_size=264, value_size=520))

    def test_a_tree_on_a_latent_fp8_cache(self, target):
        sizes = {"heads": 4, "kv_heads": 1, "head_size": 576, "value_size": 512}
        draft.check(target, lengths=[131, 7], options={"latent": True, "scales": {"k_scale": 0.3}}, **sizes)

    def test_batch_invariance(self, target):
        invariance.Sequence(target, tokens=70, heads=1, head_size=264).check_chunks([30, 70], 1, 16)


@on()
class TestKindsOfKeys:
    def test_every_fp8_code(self, target):
        quantized_cache.test_every_finite_code_is_read_exactly(target)

    def test_a_tree_on_an_fp8_cache(self, target):
        draft.test_an_fp8_cache(target)

    def test_batch_invariance(self, target):
        invariance.Sequence(target, invariance.MIXES["all"], tokens=133).check_chunks([5, 133], 5, 7)

    @pytest.mark.parametrize("block_size", [16, 128])
    def test_nan_in_blocks_that_are_not_kept(self, target, block_size):
        block_mask.test_nan_in_key_blocks_that_no_row_keeps(target, block_size, queries=3, heads=8)


@on([BFLOAT16])
class TestFp8:
    def test_rounding(self, target):
        fp8.test_every_backend_rounds_to_the_same_bits(target, head_size=128)

    def test_sinks_and_padded_rows(self, target):
        fp8.test_head_sizes(target, head_size=7, value_size=3)

    def test_float8_inputs(self, target):
        fp8.test_packed_float8_inputs(target)


@on([BFLOAT16])
class TestOtherOps:
    @pytest.mark.parametrize("length", [7, 129, 1031, 8200, 50257])
    def test_softmax(self, target, length):
        softmax.check(target, softmax.draw((3, length), target.dtype), scale=0.7, causal=True)

    def test_layouts(self, target):
        layouts.check_both_ways(target, layouts.LENGTHS, (2, 24))

    def test_append(self, target):
        append.test_new_tokens_land_in_their_slots(target, page_size=3, counts=[7, 3, 0, 20])

    def test_quantizing_append(self, target):
        quantizing_append.test_new_tokens_land_in_their_slots(target, [7, 3, 0, 20], 3, "arrays")
        quantizing_append.test_head_sizes(target, head_size=59, value_size=64)
        quantizing_append.test_every_rounding(target, scale=0.1)

    def test_merge(self, target):
        merge.test_merged_parts_equal_the_whole(target, "negative_offset+sinks")
