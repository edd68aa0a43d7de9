"""Writing values into new objects, which no version names yet."""
