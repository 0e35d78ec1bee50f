"""Pure analyses of a jaxpr, one to a file. What an analysis cannot follow is never rewritten."""
