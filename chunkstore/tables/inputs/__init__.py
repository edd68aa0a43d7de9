"""Reads tables, for `import_tables`, `extend` and `join` alike: one reader for each format."""
