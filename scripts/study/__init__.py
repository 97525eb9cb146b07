"""Compares evolution with sweeps, and with itself less one part, at equal env steps. scripts/run_study.py runs it."""
