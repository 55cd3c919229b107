"""Tokenizers, chat templates, streaming text, and parsing reasoning and tool calls."""
