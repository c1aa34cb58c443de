"""From the jaxpr of one batch element to the tensor IR."""
