"""Runs long jobs: their tasks, their receipts and their one commit."""
