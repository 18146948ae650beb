"""The library beside its peers, on an idle machine: `make benchmark`, or `make gpu-check`."""
