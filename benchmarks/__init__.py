"""Times twinattn beside its peers. `python -m benchmarks --help` lists the sets."""
