"""Takes data in: one reader for each format, on the driver that they share."""
