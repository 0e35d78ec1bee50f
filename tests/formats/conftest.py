# These need large installs, so each has its own make target, which names its file.
collect_ignore = ["test_h100.py", "test_torchao.py"]
