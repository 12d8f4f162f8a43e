"""Readers and writers for CNTK's files."""
