import os

import pytest

from tuner.backends import typical_card
from tuner.backends.intel.target import toolchain_folder
from tuner.workloads import shapes
from tuner_kernels.registry import TEMPLATES


def needs(path, remedy):
    """Skips a test if the path is missing. CI must run it, so there it fails instead."""
    return pytest.mark.skipif(not (os.environ.get("CI") or path.exists()), reason=remedy)


needs_intel = needs(toolchain_folder() / "ocloc", "run scripts/xpu-toolchain")


def default_config(name, shape, target):
    template = TEMPLATES[name]
    return template.default_for(shapes.parse(template, shape), typical_card(target))
