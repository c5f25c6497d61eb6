"""Selectors, actions and rules, which rule wins, and the table that shows it."""
