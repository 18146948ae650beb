"""Exact training of a 3D network a slab of slices at a time.

A call of the wrapped model goes through four stages:

1. `trace` runs the model's own `forward` on tensors that have no values, and gets a `graph`.
   `translate` gives each operation that it knows one of the `rules` for computing a slab.
2. `search` chooses which activations to store and how thick the slabs are, by what `costs`
   predicts for each `sweep` along the volume.
3. `execute` runs the sweeps as autograd Functions, whose backward recomputes each slab.
4. The tensors that the model returned, or that its hooks kept, receive their values.
"""
