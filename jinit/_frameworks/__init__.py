"""One adapter for each library of layers. No other code asks which it has."""
