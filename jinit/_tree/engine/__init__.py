"""Turns traced functions into few small programs, and runs them."""
