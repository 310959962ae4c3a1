"""The Triton source. Nothing imports it until a kernel has to be compiled."""
