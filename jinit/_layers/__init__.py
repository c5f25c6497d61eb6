"""What each parameter is, read from each framework. Chooses no distribution."""
