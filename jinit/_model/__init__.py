"""One model, whatever its library: its tree, its paths, its call and `describe`."""
