"""Making a change into the next version, beside other writers."""
