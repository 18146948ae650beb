"""Narrow copies of the networks that people train, from their own libraries."""

from benchmarks.networks import five

# Each takes the number of channels at full resolution.
NETWORKS = {name: lambda width, name=name: five(width)[name]() for name in five()}
