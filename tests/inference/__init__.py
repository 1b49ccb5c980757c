"""Tests of prediction, prediction output, evaluation and model inspection."""
