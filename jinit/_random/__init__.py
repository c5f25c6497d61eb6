"""Keys, Threefry, standard variates, and rounding them once."""
