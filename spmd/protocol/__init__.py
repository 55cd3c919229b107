"""Requests and responses, as every interface has them: HTTP, batch files, Python and the CLI."""
