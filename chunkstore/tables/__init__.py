"""A selection as a table: Arrow, SQL and pandas."""
