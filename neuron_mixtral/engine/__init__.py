"""From requests to tokens: the step loop, its thread, and what feeds it."""
