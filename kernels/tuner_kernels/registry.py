"""The built-in templates, by name. docs/extending.md shows how to add one."""

import importlib

from tuner_kernels.template import Template

# One line for each kernel's folder, whose templates.py lists its templates in TEMPLATES.
FOLDERS = (
    "attention",
    "attention_backward",
    "gemm",
    "moe",
)

TEMPLATES: dict[str, Template] = {
    template.name: template
    for folder in FOLDERS
    for template in importlib.import_module(f"tuner_kernels.{folder}.templates").TEMPLATES
}
