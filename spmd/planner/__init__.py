"""Choosing a plan for a cluster, by forecasts of memory and speed."""
