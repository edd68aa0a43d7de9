"""A selection as text, previews and notebook HTML."""
