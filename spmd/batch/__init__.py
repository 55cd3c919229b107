"""Offline batch jobs: a JSONL file of requests in, one of results out, resumable after a kill."""
