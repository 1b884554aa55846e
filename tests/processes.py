"""Running Python in a process of its own, on the same packages as the tests."""

import os
import subprocess
import sys


def python(*arguments, path=(), cwd=None, **environment):
    """What it prints. It must succeed."""
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, [*path, *sys.path]))
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, env=os.environ | environment
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
