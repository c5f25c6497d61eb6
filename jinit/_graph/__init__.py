"""What a traced computation says of each parameter. It knows no library.

`computation.py` runs the first four steps, and `contexts.py` the fifth:

1. Build. `building.py` inlines calls and unrolls loops into one graph (`nodes.py`).
   `rewriting.py` gives equal functions one form, and `constants.py` evaluates what
   depends on no input.
2. Classify. `signals.py` tells data from weights. `curves.py` and `norms.py` run steps
   on a few numbers, which shows what is a rectifier, a sigmoid, a norm or a softmax.
3. Place. `weights.py` and `weight_norm.py` track a parameter's axes (`layout.py`) until
   it meets the data. `uses.py` says what it is there, and `specs.py` makes its `Spec`.
4. Connect. `attention.py`, `branches.py`, `projections.py` and `gates.py` follow each
   layer's output, to find its job in the model.
5. Condense. `flow.py` lists the places where a signal gets a new size, which `auto`
   follows. With `surroundings.py` and `images.py`, that makes each layer's context.

On demand, `wiring.py` follows a layer's units to the layers that read them, and
`own_values.py` reads from an init's jaxpr which leaves come from no key.
"""
