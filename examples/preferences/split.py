"""Hold out every tenth row of a JSON array. Usage: python split.py FILE"""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    rows = json.loads(Path(sys.argv[1]).read_bytes())
    parts = {"train.json": [row for index, row in enumerate(rows) if index % 10], "val.json": rows[::10]}
    for name, part in parts.items():
        Path(name).write_text(json.dumps(part), encoding="utf-8")
        print(f"{name}: {len(part):,} rows")
