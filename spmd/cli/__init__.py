"""What the commands share: flags, error reporting and terminal output."""
