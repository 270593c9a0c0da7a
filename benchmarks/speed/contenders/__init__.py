"""One file per tool. Each runs in its own process, as `python -m <module> JOB`."""
