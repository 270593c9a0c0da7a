"""Print each dependency of pyproject.toml at the lowest version that it allows, as a constraints file."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
for requirement in project["dependencies"]:
    found = re.match(r"([\w.-]+)(?:\[.*\])?>=([\w.]+)", requirement)
    if found is None:
        raise SystemExit(f"{requirement} has no lower bound.")
    print(f"{found[1]}=={found[2]}")
