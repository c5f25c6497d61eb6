"""Turns a traced computation into a few small compiled programs, and runs them.

An init spends most of its time compiling, so the aim is to compile little. Read the
files in this order: `graph`, `ops`, `interpreter`, `pointwise`, `jobs`, `compiler`,
`runner`. The rest handle keys, loops, batches and leaves that share work. The engine
knows nothing about rules or layers.
"""
