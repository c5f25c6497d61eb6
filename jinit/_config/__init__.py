"""Initializers and rules, to and from data and files."""
