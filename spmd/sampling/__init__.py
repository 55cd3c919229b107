"""Choosing tokens from logits that are split over ranks, with penalties and grammars."""
