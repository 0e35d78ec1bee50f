"""Fuses a dot, a softmax and a dot, so that the scores are never held whole.

`finding` cuts them out of the program, `roles` names their axes, and `softmax` reads the ops in
between as `terms`. `band` is what those hide for any input, and `masks` for one batch.
`choice` picks a route: `cudnn`, the user's `own_kernel`, or `blockwise`.
"""
