"""The first stage: running the model's own `forward` to get its graph, without computing anything.

    tracer.py           start here: `trace`, and `graph_of` to print a model's graph
    mode.py             sees each torch call, and defers it or runs it at once
    fake_run.py         finds what a call does, by making it on fake tensors
    watcher.py          watches that fake call's operators, for its memory and its kind
    decompositions.py   rewrites functions, such as dropout, in terms of others that have rules
    losses.py           makes nodes for a loss's check of its labels, and for its sum over ranks
    deferred_call.py    turns a call into nodes, through its rule if it has one
    lazy.py             the tensors that the model gets back from a deferred call
    pending.py          the nodes so far, which become a graph
    segments.py         computes them at a graph break, and after the model returns
    placeholders.py     keeps large tensors fake while a model is only being planned
    resident_bytes.py   counts the memory that is in use before a graph starts

`torch.export` would give a graph too, but it allows no graph breaks and keeps no hooks.
"""
