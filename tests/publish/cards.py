"""Run the commands on an export's card."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path


def commands(folder, server):
    """Return the words of the card's command that starts this server, and the command below it."""
    start, ask = re.search(rf"^({server} .*)\n(.*)", (folder / "README.md").read_text(), re.MULTILINE).groups()
    return shlex.split(start, comments=True), ask


def output_of(command, folder, url):
    """Run a command in a shell as it is printed, but for the server's port."""
    environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    command = re.sub(r"http://127\.0\.0\.1:\d+", url, command)
    done = subprocess.run(command, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
    return done.stderr if done.returncode else done.stdout
