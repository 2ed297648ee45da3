"""One module per analysis: a target and options in, a Dataset out."""
