"""Models on disk: their description, the sources we read and the file we write."""
