"""The stored structures: bytes in, structures out. docs/format.md specifies them."""
