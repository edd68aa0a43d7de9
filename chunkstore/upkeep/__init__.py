"""compact, gc and verify."""
