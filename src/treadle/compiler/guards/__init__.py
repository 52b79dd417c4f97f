"""When a compiled function may skip its Python.

A call is a pure function of the state that it can reach. So if that state is as it was, and the
call left it as it found it, the Python would only make the same recorded calls again.

`watch` lists the lines that run, and `bytecode` says which names each spells. Before a line runs,
`reach` follows those names from all that the call could already get at: through the variables of
`functions`, the `attributes` of objects and the `structure` of containers. Each value must be
`allowed`, and becomes a guard in a `table` that native code checks. `proof` puts these together,
and `replay` writes the function that makes a later call without the Python, from its `inputs` and
`results`. `changes` uses the same guards to tell an exporter what a call changed.
"""
