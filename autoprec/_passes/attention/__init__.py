"""Fuses a dot, a softmax and a dot, so that the scores are never held whole.

`finding` cuts them out of the program, `roles` names their axes, `softmax` reads the ops in
between, and `plan` picks one of the `routes`.
"""
