"""Reading rows from files, Python objects and hub datasets."""
