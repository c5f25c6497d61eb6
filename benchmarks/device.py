"""Which device JAX finds: `python -m benchmarks.device`."""

import json

import jax

if __name__ == "__main__":
    device = jax.devices()[0]
    print(json.dumps({"platform": device.platform, "kind": device.device_kind}))
