"""The modules of report.py. They form a package so that one import works installed or not."""
