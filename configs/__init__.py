"""The shipped configs, which `--config` finds by name."""
