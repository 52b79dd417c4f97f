"""Everyday models from many fields, which show whether speed carries over beyond the workloads.

Any noise that a loss needs comes with the batch, so that both libraries see the same numbers.
"""
