"""What to export, and the pipeline that exports it."""
