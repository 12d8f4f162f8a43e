"""The binary format of BrainScript and NDL models."""
