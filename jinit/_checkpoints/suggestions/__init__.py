"""From leftovers to a `rename=` that would place them. Nothing here is applied."""
