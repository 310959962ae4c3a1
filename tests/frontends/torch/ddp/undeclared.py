"""The fault that the DDP tests exist to catch: a backward op that writes its gradients without saying so."""

import contextlib
import re
from unittest import mock

import torch

from twinattn.torch._attention import _QKVPACKED

DECLARED = torch.ops.twinattn.attention_qkvpacked_backward.default

_LIBRARY = torch.library.Library("twinattn_undeclared", "DEF")
_LIBRARY.define(re.sub(r"Tensor\(\w!\)", "Tensor", str(DECLARED._schema).removeprefix("twinattn::")))
UNDECLARED = torch.ops.twinattn_undeclared.attention_qkvpacked_backward.default
_LIBRARY.impl(UNDECLARED, lambda *arguments: DECLARED(*arguments), "CompositeExplicitAutograd")
torch.library.register_fake(UNDECLARED, lambda *arguments: None, lib=_LIBRARY)


def _call_undeclared(tensors, numbers):
    UNDECLARED(**tensors, **numbers)


@contextlib.contextmanager
def undeclared_backward():
    """Sends every backward pass of `attention_qkvpacked`, eager or traced, through the faulty op."""
    with (
        mock.patch.object(_QKVPACKED.backward, "mutating", side_effect=_call_undeclared) as faulty,
        mock.patch("twinattn.torch._operator.is_observed", lambda: True),
        mock.patch("twinattn.torch._autograd.is_observed", lambda: True),
    ):
        yield
    assert faulty.called
