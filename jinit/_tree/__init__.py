"""Selectors, actions, plans and their execution."""
