"""The entry point. It imports nothing until Ctrl-C can be caught."""

import os
import sys


def main() -> None:
    """Run the `tuner` command."""
    # The sampler's matrices are small, and threads for them would wait on the cores that are compiling.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        from tuner import cli
    except KeyboardInterrupt:
        sys.exit(130)
    cli.main(prog_name="tuner")


if __name__ == "__main__":
    main()
