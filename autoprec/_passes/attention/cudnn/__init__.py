"""The route through cuDNN.

`route` picks one of the `forms` for each batch's mask, `calls` takes the kernels through `vmap` and
sharding, and `launch` fits one device's arrays to what cuDNN takes.
"""
