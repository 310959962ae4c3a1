"""The other module from which flash-attn's functions are imported."""

from twinattn.compat.flash_attn import *  # noqa: F403
