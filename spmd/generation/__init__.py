"""From requests to text, many at a time: scheduling, the prefix cache and speculation."""
