"""The program's entry."""

import os
import signal


def start() -> None:
    if os.getpid() == 1:  # in a container, where a signal with no handler would be ignored
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    usual = signal.signal(signal.SIGINT, signal.SIG_DFL)  # or Ctrl-C during the imports prints a traceback
    from chiasm_cli.main import main

    signal.signal(signal.SIGINT, usual)
    main()


if __name__ == "__main__":
    start()
