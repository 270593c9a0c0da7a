"""One tool a file. Each is run as `python -m <module> JOB`, in a process of its own."""
