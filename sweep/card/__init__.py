"""Rewriting a traced program so that a card runs it sooner.

The algorithms are plain JAX, and a run is known by that plain trace. What is done here changes
only rounding, and is chosen anew each time that a program is compiled.
"""
