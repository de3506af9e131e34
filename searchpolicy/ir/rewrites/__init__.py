"""Rewrites of a definition's maths into another form that has the same results.

Each finds its pattern by form alone. A `Rewrite` step applies one by its name in `catalogue`, and a
generator's rules say where that is worth a trial. A rewrite may reorder a sum. It may not change
which outputs are NaN or infinite, or lose accuracy: its kernels are checked against the original.
"""
