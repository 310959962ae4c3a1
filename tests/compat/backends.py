"""Which backend an adapter must reach."""

from tests.support.targets import served_by, why_unavailable


def served_by_the_fastest(device):
    """Asserts that 16-bit calls inside the block run on the device's best backend, and on no other."""
    if device == "cpu":
        return served_by("cpu")
    return served_by("portable" if why_unavailable("hopper") else "hopper")
