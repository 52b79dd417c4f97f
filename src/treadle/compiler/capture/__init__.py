"""From public calls to graphs: deferred execution.

`recorder` takes each call and follows it down the `trie`, by its `keys`. The calls since Python
last needed a value are a `stretch`. Once a path repeats, a `trace` finds what each call returns,
so that later calls need only hand out `placeholders`. When a value is needed, a `plan` runs the
whole stretch as one graph, and `gradients` lets a later backward pass go through it.
"""
