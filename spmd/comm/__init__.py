"""Collectives: their algorithms, wire formats and tuning."""
