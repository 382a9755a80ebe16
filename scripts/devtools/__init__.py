"""The Python behind the commands in scripts/, which put that folder on PYTHONPATH."""
