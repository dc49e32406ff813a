"""The child process of `hf_model.read`. It reads `trace`'s arguments as JSON, and writes the result or the error."""

import contextlib
import json
import os
import resource
import sys
from pathlib import Path

from tuner.errors import BadInput
from tuner.importing import import_without_gc
from tuner.workloads import hf_model

# transformers uses these if they are installed. They load kernels from the Hub, or need tensors with data.
_HIDDEN_PACKAGES = "kernels", "fla", "mamba_ssm", "causal_conv1d", "flash_attn"


def main() -> None:
    """Trace one model, within the limit on memory."""
    sys.modules.update(dict.fromkeys(_HIDDEN_PACKAGES))  # type: ignore[arg-type]
    passes = import_without_gc("tuner.workloads.meta_model.passes")
    arguments = json.load(sys.stdin)
    with contextlib.suppress(OSError, ValueError):
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + hf_model.MAX_GIB * 2**30,) * 2)
    result: object
    try:
        with contextlib.redirect_stdout(sys.stderr):
            result = passes.trace(*arguments)
    except BadInput as error:
        result = str(error)
    except MemoryError:
        result = f"building the model took over {hf_model.MAX_GIB} GiB: check the config's sizes"
    print(json.dumps(result), flush=True)
    # A normal exit would spend about a second freeing what torch and transformers made.
    os._exit(0)


main()
