"""The Hopper kernels' own source, run on the host, against the float64 reference.

This is a sample that fits CI. `python -m tests.emulator.conformance sm_90` runs the whole conformance suite.
"""

import pytest

from tests.conformance import test_block_mask as block_mask
from tests.conformance import test_cache as cache
from tests.conformance import test_draft as draft
from tests.conformance import test_fp8 as fp8
from tests.conformance import test_invariance as invariance
from tests.conformance import test_jvp as jvp
from tests.conformance import test_latent as latent
from tests.conformance import test_numbers as numbers
from tests.conformance import test_quantized_cache as quantized_cache
from tests.conformance import test_schedules as schedules
from tests.conformance import test_sparse as sparse
from tests.conformance import test_varlen as varlen
from tests.conformance import test_wide as wide
from tests.emulator.device import emulating
from tests.support import frontends
from tests.support.accuracy import assert_accurate
from tests.support.cases import BUCKETS, EVERYTHING
from tests.support.dtypes import FLOAT16
from tests.support.targets import Target

# The first test compiles the kernels.
pytestmark = pytest.mark.slow

ONE_GROUP = {"batch": 1, "heads": 2, "kv_heads": 1}


@pytest.fixture
def target():
    """Two multiprocessors make each block take several tiles. The 16-bit types share their source."""
    pytest.importorskip("torch")
    with emulating("sm_90", multiprocessors=2, leave_out="_bfloat16"):
        yield Target(frontends.load("torch"), "hopper", FLOAT16)


@pytest.mark.parametrize(("head_size", "value_size"), BUCKETS)
@pytest.mark.parametrize("features", ["causal", "window+kv_lengths+deterministic", "bias+sinks", EVERYTHING])
def test_every_tiling(target, features, head_size, value_size):
    target.check(target.case(features, head_size=head_size, value_size=value_size, **ONE_GROUP))


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize(("queries", "keys"), [(50, 50), (50, 109), (300, 77), (5, 1500)])
def test_few_queries_or_few_keys(target, queries, keys, head_size):
    target.check(target.case(queries=queries, keys=keys, head_size=head_size, **ONE_GROUP))


@pytest.mark.parametrize("head_size", [64, 128])
def test_moving_the_reference(target, head_size):
    numbers.test_a_late_score_far_above_the_earlier_ones(target, "plain", head_size)


def test_a_large_row_that_meets_nan(target):
    numbers.test_a_large_row_that_meets_nan_leaves_its_neighbours_alone(target)


def test_a_padded_step(target):
    schedules.test_a_step_whose_padding_fills_whole_tiles_and_sequences(target, 300)


def test_exact_rows(target):
    schedules.test_groups_that_fill_their_tiles_exactly(target, 9, 13, 136, "causal")


@pytest.mark.parametrize(("features", "head_size", "keys"), [("plain", 24, 390), ("causal", 40, 1540)])
def test_kept_dq(target, features, head_size, keys):
    schedules.test_dq_cleared_and_rounded_by_the_main_loop(target, features, head_size, 130, keys)


@pytest.mark.parametrize("head_size", [72, 96, 128])
@pytest.mark.parametrize(("queries", "steps"), [(127, "short_steps"), (159, "-short_steps")])
def test_both_steps_of_the_single_pass(target, queries, steps, head_size):
    schedules.test_the_single_pass_takes_the_steps_that_waste_least(
        target, "plain", queries, steps, head_size
    )


def test_no_queries(target):
    schedules.test_many_heads_with_no_queries_have_no_dq_to_keep(target, 400)


def test_stored_ds(target):
    schedules.test_ds_stored_for_some_heads_at_a_time(target, "plain", 200, 200)


@pytest.mark.parametrize("features", ["causal+sinks", "dropout+deterministic"])
def test_packed_sequences(target, features):
    varlen.check(target, *varlen.uneven(target, features))


@pytest.mark.parametrize("queries", [1, 20, 150])
@pytest.mark.parametrize("page_size", [None, 7, 16], ids=["contiguous", "gathered", "paged"])
def test_caches(target, page_size, queries):
    options = {"lengths": [700, 170, 0], "queries": queries, "page_size": page_size}
    case, expected = cache.make(target, heads=2, kv_heads=1, **options)
    assert_accurate(target.run_cached(case), expected)


@pytest.mark.parametrize(("queries", "head_size"), [(1, 64), (1, 128), (1, 256), (70, 128)])
def test_fp8_caches(target, queries, head_size):
    quantized_cache.check(target, queries=queries, head_size=head_size)


@pytest.mark.parametrize("queries", [7, 70])
def test_draft_trees(target, queries):
    draft.check(target, lengths=[131, 192], queries=queries)


@pytest.mark.parametrize("block_size", [48, 128])
def test_block_masks(target, block_size):
    target.check(block_mask.make(target, block_size=block_size, batch=1))


@pytest.mark.parametrize("features", ["causal+kv_lengths", "softcap+scattered_segments+dropout"])
def test_wide_heads(target, features):
    target.check(wide.make(target, features, queries=40, keys=70))


@pytest.mark.parametrize(
    ("page_size", "scales"), [(64, None), (16, None), (7, {"k_scale": 0.013})], ids=["tiles", "boxes", "fp8"]
)
def test_latent_caches(target, page_size, scales):
    latent.check(target, lengths=[200, 0, 9], heads=80, page_size=page_size, options={"scales": scales})


def test_latent_caches_of_one_length(target):
    latent.check(target, "window_left", [200, 190, 200], heads=32, queries=3)
    latent.check(target, "sinks", [330], heads=20)


def test_chosen_latent_keys(target):
    case, expected = sparse.make(target, sparse.Pattern(70), "causal", latent=True, heads=16, **sparse.MLA)
    assert_accurate(sparse.run(target, case, wrt=()), expected)


def test_batch_invariance(target):
    invariance.test_chunk_sizes_and_page_layouts(target, invariance.MIXES["all"], 5, 7)
    invariance.test_other_rows_of_the_tile_do_not_matter(target)


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("features", ["plain", "offsets+window_left+q_lengths+kv_lengths"])
def test_forward_mode(target, features, head_size):
    jvp.check(target, jvp.make(target, features, head_size=head_size))


class TestFp8:
    @pytest.mark.parametrize("head_size", [64, 128, 256])
    def test_every_tiling(self, target, head_size):
        fp8.test_head_sizes(target, head_size, head_size)

    def test_scales_that_change(self, target):
        fp8.test_blocks_of_very_different_sizes(target, head_size=64)

    def test_packed_sequences(self, target):
        fp8.test_packed_sequences(target, "causal+sinks")

    def test_large_scores(self, target):
        fp8.test_large_scores_in_one_sequence_of_three(target, queries=3, keys=700, packed=True)

    def test_float8_inputs(self, target):
        fp8.test_packed_float8_inputs(target)


def test_a_gradient_after_forward_mode(target):
    jvp.test_a_gradient_flows_through_the_primal_output(target)
