"""What several examples share: flags, data, models and reports."""
