"""Small networks for the digits, with good and bad starts, and how each trains."""
