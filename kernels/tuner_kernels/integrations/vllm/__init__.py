"""The `vllm-moe` template, which tunes the fused MoE kernel of the installed vLLM. docs/vllm.md describes it."""
