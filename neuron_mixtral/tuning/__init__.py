"""`tune`: which forms work on this device, and how fast they run."""
