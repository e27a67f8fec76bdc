"""Predictions as files that people correct: a workbook, a CSV file, or tasks for Label Studio."""
