collect_ignore = ["test_h100.py"]  # `make test-h100` installs what it needs, and names it.
