"""What a traced computation says of each parameter. It knows no library."""
