"""The entry point. It imports nothing until Ctrl-C can be caught."""

import sys


def main() -> None:
    try:
        from tuner import cli
    except KeyboardInterrupt:
        sys.exit(130)
    cli.main(prog_name="tuner")


if __name__ == "__main__":
    main()
