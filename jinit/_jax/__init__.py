"""The only users of JAX's less stable interfaces."""
