"""A file of requests in, a file of results out, and nothing lost if the job is killed."""
