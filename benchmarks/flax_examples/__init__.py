"""Trains small public models from their authors' start and from `auto`'s."""
