"""Runs a command until standard input closes, as it does even when the process that started this one is killed."""

import os
import subprocess
import sys
import threading


def main(command: list[str]) -> int:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def kill_when_alone() -> None:
        os.read(0, 1)
        child.kill()

    try:
        threading.Thread(target=kill_when_alone, daemon=True).start()
        return child.wait()
    finally:
        child.kill()
        child.wait()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
