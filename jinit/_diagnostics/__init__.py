"""Seeing whether a model will train, and rescaling it so that it does."""
