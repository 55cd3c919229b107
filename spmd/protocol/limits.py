"""The limits on one request."""

MAX_SCHEMA_BYTES = 256 << 10  # of `tools` and `response_format` together
MAX_CHOICES = 128  # of one request: its prompts times n
MAX_LOGPROBS = 1 << 20  # of one request: its choices, times their tokens, times 1 + top_logprobs
MAX_BIASES = 1 << 18  # of one request: its choices times the entries of logit_bias
MAX_ECHOED = 1 << 24  # characters, over all choices of one request
MAX_MESSAGES = 4096
MAX_TOKENIZED = 1 << 20  # characters for /tokenize, or tokens for /detokenize
