"""The ranks of a job: their messages, their watchdog, and how they end together."""
