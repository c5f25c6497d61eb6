"""A jaxpr into few compiled programs. It knows no rule and no layer."""
