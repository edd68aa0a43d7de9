"""Reading one version: from positions and ids to checked bytes and values."""
