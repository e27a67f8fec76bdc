"""Private and atomic writing, locks, digests, and keeping patient text out of logs."""
