"""`Param`, the layouts of stock layers, and inference from names."""
