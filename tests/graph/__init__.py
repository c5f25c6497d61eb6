# Importing a zoo registers its models, which must not depend on the order of tests.
from tests.graph import mixing_zoo, odd_zoo  # noqa: F401
