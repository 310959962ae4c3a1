import unittest

import jax
import numpy as np

from twinattn.jax import attention


class AttentionTest(unittest.TestCase):
    def test_it_matches_jax(self) -> None:
        q, k, v = jax.random.normal(jax.random.key(0), (3, 2, 100, 4, 32))
        with jax.default_matmul_precision("highest"):
            expected = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        found = jax.jit(lambda q, k, v: attention(q, k, v, causal=True))(q, k, v)
        np.testing.assert_allclose(np.asarray(found), expected, atol=1e-5)


if __name__ == "__main__":
    unittest.main()
