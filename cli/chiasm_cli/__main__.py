"""The program's entry."""

import signal


def start() -> None:
    usual = signal.signal(signal.SIGINT, signal.SIG_DFL)  # or Ctrl-C during the imports prints a traceback
    from chiasm_cli.main import main

    signal.signal(signal.SIGINT, usual)
    main()


if __name__ == "__main__":
    start()
