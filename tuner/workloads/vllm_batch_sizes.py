"""The batch sizes that a config file of vLLM's covers. A layer of `vllm-moe` is tuned at all of them by default."""

KERNEL = "vllm-moe"
BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
