"""This process's part in a job: its rank, the store, the watchdog and how it ends."""
