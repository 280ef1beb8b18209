"""The `kvferry` console script, which becomes the native command."""

import os
import signal
import sys

from kvferry._library import command_path


def main() -> None:
    command = command_path()
    # Python ignores these, and an ignored signal stays so across exec.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execv(command, ["kvferry", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"kvferry: cannot run {command}: {error.strerror}")
