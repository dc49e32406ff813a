"""Names the formats that people mistake for a shape file, so that the error can say what to give in their place."""

import re

_PROFILE = "give a PyTorch profiler trace made with record_shapes=True"
_TUNABLEOP = "run with PYTORCH_TUNABLEOP_RECORD_UNTUNED=1, or " + _PROFILE

# What the start of each holds, its name, and the advice.
_FORMATS = (
    (r'"model_type"\s*:|"num_hidden_layers"\s*:', "a Hugging Face model's config", "pass it as --model"),
    (r'"schema"\s*:.*"nodes"\s*:', "a PyTorch execution trace", _PROFILE),
    (r"Self CPU %.*Self CPU", "the PyTorch profiler's summary table", _PROFILE),
    (r'\A\s*\[\s*\{[^{}]*"ph"\s*:', "a Chrome trace with no torch ops", _PROFILE),
    (r"Time \(%\)\W+Total Time \(ns\)|\ANVIDIA Tegra Profiler|GrdX\W+GrdY", "an Nsight Systems report", _PROFILE),
    (r"==PROF==|Kernel Name.*Metric Name", "an Nsight Compute report", _PROFILE),
    (r"=== (Device|API) Timing Summary ===", "a unitrace summary", "run with ONEDNN_VERBOSE=1, or " + _PROFILE),
    (r"\[cublasLt\]\[|^[Ii]! cuBLAS", "a cuBLAS log", _TUNABLEOP),
    (r"(hipblaslt|rocblas)-bench\b|rocblas_function", "a hipBLASLt or rocBLAS log", _TUNABLEOP),
    (r"^MKL_VERBOSE ", "an MKL verbose log", _PROFILE),
    (r"^\W*(--matmul|--batch=|\d+x\d+:\d+x\d+)", "a benchdnn input file", "give the log of ONEDNN_VERBOSE=1"),
    (r'\A\s*\{.{0,80}"\d+"\s*:\s*\{\s*"BLOCK_SIZE_M"', "a file of vLLM's tuned configs", "pass the model as --model"),
    (r"\ASQLite format 3", "a SQLite database", "pass tuner's own as --db, or " + _PROFILE),
    (r"\APAR1", "a Parquet file", "it is not a text file, so save it as CSV"),
)


def describe(head: str) -> str | None:
    """Returns "is a ...: advice" if the start of a file shows a known format that holds no shapes that we read."""
    for pattern, name, advice in _FORMATS:
        if re.search(pattern, head[:4096], re.DOTALL | re.MULTILINE):
            return f"is {name}, which is not read as shapes: {advice}"
    return None
