"""How the models under cases/ are built. Runs under real CNTK 2.7, so on Python 3.6."""
