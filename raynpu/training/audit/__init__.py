"""Computes work again, to find devices that compute wrongly and to explain a NaN or a loss spike.

`guard` runs the periodic check, and `verdict` explains a bad step. Both replay forward and backward passes that change
nothing. During a replay, `products` checks each matrix product, and `replicas` compares what `training/probes.py`
measures between the ranks. `copies` checks the collectives and the copies of each weight.
"""
