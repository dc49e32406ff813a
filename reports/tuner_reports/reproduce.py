"""The `tuner run` command that reproduces a failed trial, or the reason that there is none."""

import re
import shlex

from tuner_db import StudySummary, Trial, canonical, format_kv

# The version of a user's template is a hash of its source. Of the built-ins, only these have had such a version.
# This repeats `tuner_kernels.version.is_builtin_result`, because importing that would import torch.
_SOURCE_HASH = re.compile("[0-9a-f]{16}")
_HASHED_BUILT_INS = ("attn", "attn-varlen", "attn-decode", "attn-sparse", "gemm")


def why_no_command(study: StudySummary) -> str:
    """Returns why `tuner run` cannot run a study's configs, or "" if it can."""
    setup = study.setup
    if "captured_bytes" in study.key_rules.get("sample", ()):
        return (
            "A captured kernel has no command that runs one config. "
            "To reproduce a failure, leave only that config in the kernel's autotuner, and run the program."
        )
    is_built_in = setup.kernel in _HASHED_BUILT_INS or not _SOURCE_HASH.fullmatch(setup.template)
    if not (is_built_in or ".py:" in _source(study)):
        return (
            "There is no command that reproduces a failure, because the template's file is not known. "
            "Search it as FILE.py:NAME, and not as a Python object, to get one."
        )
    if not all(re.fullmatch(r"[^,\s]+", str(value)) for value in study.shape.values()):
        return (
            "There is no command that reproduces a failure: --shape takes no empty value, or one with a comma or space."
        )
    return ""


def command(study: StudySummary, trial: Trial) -> str:
    """Returns the `tuner run` command that reproduces a trial, or "" if there is none."""
    if why_no_command(study):
        return ""
    outcome = trial.outcome
    # A value that contains a comma needs JSON, since name=value pairs are split on commas.
    config = canonical(trial.config) if "," in "".join(map(str, trial.config.values())) else format_kv(trial.config)
    words = ["tuner", "run", "--kernel", _source(study), "--shape", format_kv(study.shape), "--config", config]
    words += ["--device", "cpu"] * study.setup.interpreted
    words += ["--seed", str(outcome.kernel_metadata["seed"])] if outcome.kernel_metadata.get("seed") else []
    words += ["--timeout", f"{outcome.timeout_s:g}"] if outcome.status == "timeout" and outcome.timeout_s else []
    return shlex.join(words)


def _source(study: StudySummary) -> str:
    """Returns the last search's --kernel. For a Template object or a captured kernel, that is only its name."""
    return str(study.key_rules.get("source", study.setup.kernel))
