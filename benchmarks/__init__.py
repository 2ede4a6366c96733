"""Times primgrad beside its peers. Run `python -m benchmarks --help`."""
