"""`scaled_dot_product_attention` against the function that it replaces."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as original

from tests.torch.calls import assert_close, normal, with_gradients
from twinattn.torch import scaled_dot_product_attention as ours

# The leading axes of query, key and value, a mask's shape, and keywords. There are 5 queries and 7 keys.
CASES = {
    "plain": ((2, 3), (2, 3), (2, 3), None, {}),
    "top-left causal": ((2, 3), (2, 3), (2, 3), None, {"is_causal": True, "scale": 0.7}),
    "rank 2": ((), (), (), (5, 7), {}),
    "rank 3": ((3,), (3,), (3,), (3, 5, 7), {}),
    "rank 5": ((2, 3, 2), (2, 3, 2), (2, 3, 2), (2, 1, 1, 5, 7), {}),
    "rank 5, shared mask": ((2, 3, 2), (2, 1, 2), (1, 3, 2), (1, 7), {}),
    "rank 3 mask": ((2, 3), (2, 3), (2, 3), (3, 5, 7), {}),
    "mixed ranks": ((2, 3), (3,), (), None, {}),
    "shared keys": ((2, 3), (1, 1), (1, 1), (2, 1, 1, 7), {}),
    "shared queries": ((1, 1), (2, 3), (2, 3), None, {}),
    "grouped": ((2, 4), (2, 2), (2, 2), (1, 4, 5, 7), {"enable_gqa": True}),
    "grouped, rank 3": ((4,), (2,), (2,), None, {"enable_gqa": True}),
    "grouped unevenly": ((2, 6), (2, 2), (2, 3), None, {"enable_gqa": True}),
    "everything dropped": ((2, 3), (2, 3), (2, 3), None, {"dropout_p": 1.0}),
}


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_matches_the_original(device, name, additive):
    q, k, v, mask_shape, keywords = CASES[name]
    shapes = [(*q, 5, 8), (*k, 7, 8), (*v, 7, 4)] + ([mask_shape] if additive and mask_shape else [])
    inputs = [normal(device, *shape) for shape in shapes]
    if mask_shape and not additive:
        keywords = keywords | {"attn_mask": torch.rand(mask_shape, device=device) > 0.3}
    with sdpa_kernel(SDPBackend.MATH):
        expected = with_gradients(
            lambda *x: [original(*(t.double() for t in x), **keywords).to(x[0].dtype)], inputs
        )
    assert_close(with_gradients(lambda *x: [ours(*x, **keywords)], inputs), expected)


@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_causal_bias_objects(bias):
    inputs = [torch.randn(2, 3, tokens, 8) for tokens in (5, 7, 7)]
    assert_close([ours(*inputs, bias(5, 7))], [original(*inputs, bias(5, 7))])


def test_the_output_lies_as_the_query_does():
    x = torch.randn(2, 5, 3, 8)
    assert ours(*[x.transpose(1, 2)] * 3).transpose(1, 2).is_contiguous()
    assert ours(x, x, x).is_contiguous()


def test_errors_name_this_function():
    q, k = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8)
    with pytest.raises(ValueError, match=r"^scaled_dot_product_attention: .*enable_gqa=True"):
        ours(q, k, k)
    with pytest.raises(ValueError, match=r"^scaled_dot_product_attention: attn_mask must broadcast"):
        ours(q, q, q, torch.ones(5, 6))
    with pytest.raises(ValueError, match=r"^scaled_dot_product_attention: dropout must be between"):
        ours(q, q, q, dropout_p=2)
