"""How each kind of operation computes some slices of its result from slices of its inputs."""
