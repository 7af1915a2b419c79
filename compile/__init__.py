"""From a function of tensors to a cached graph. Nothing here knows about Mixtral."""
