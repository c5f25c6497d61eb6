"""Where copied values come from."""
