"""From public calls to graphs: deferred execution.

`recorder` takes each call and follows it down the `trie`, by its `keys`; `growth` adds new ones.
The calls since Python last needed a value are a `stretch`. Once a path repeats, a `trace` finds
what each call returns, so that later calls need only hand out `placeholders`. When a value is
needed, a `plan` runs the whole stretch as one graph, and `gradients` lets a later backward pass go
through it.

These terms are used throughout the package:

| Term | Meaning |
|---|---|
| step | one recorded call, as a node of the trie; not a training step |
| slot | a tensor's number in its stretch, in order of first appearance |
| outside tensor | an operand that was made before the stretch; *admitting* it gives it a slot |
| pending | a result whose values have yet to be computed |
| cold | run at once on NumPy, and only counted; the opposite of deferred |
| outcome | what tracing a call showed: the results to hand out, and its effects on operands |
| edge | a leaf, or an older autograd node, that the stretch's gradients flow to |
| exposed | memory that NumPy or DLPack can reach, and so may change unseen |
| early check | a `Require` that is tested when its call is recorded |
| late check | a `Require` that is tested at the flush |
| heat | a weighted count of runs, which decides when to trace and compile; see `compiler.costs` |
| session | one call of a compiled function |
"""
