"""What has happened in a run: the ledger, the trackers that show it, and reading it back."""
