"""The mutable, cyclic CNTK graph that people load, build and edit."""
