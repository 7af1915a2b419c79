"""From a source to a runner, or to an artifact."""
