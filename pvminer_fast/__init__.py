"""PVminerLLM2 training for structured extraction from patient text."""
