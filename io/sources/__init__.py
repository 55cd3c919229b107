"""Readers for other tools' model formats."""
