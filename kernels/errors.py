"""The error that backends and the kernel runtime raise for the user to read."""


class BackendError(Exception):
    """A limit or a failure of a device. Its message names the cause and the fix."""
