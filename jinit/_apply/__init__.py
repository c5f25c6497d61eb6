"""`init`, `reinit` and `plan`: from the winning rules to arrays in their places."""
