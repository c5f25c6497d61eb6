"""Tables, progress bars and warnings."""
