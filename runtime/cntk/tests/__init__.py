"""Holds the one helper of CNTK's tests that its tutorials call."""
