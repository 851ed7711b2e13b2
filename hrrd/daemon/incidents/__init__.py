"""Notices hangs, stragglers and deaths while the daemon runs."""
