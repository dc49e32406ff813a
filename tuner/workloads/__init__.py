"""Where the shapes to tune come from. docs/shapes.md describes the formats for users.

sources           collects a command's shapes from all of the below: start here
shapes            parses one shape, such as `--shape m=64,n=64,k=64`
shape_file        reads `--shapes FILE`, through `csv_format`, `json_format` or `tunableop`, and then `cells`
lengths_file      reads `lengths=FILE` in an `attn-varlen` shape
hf_model          reads `--model`'s config, and traces the model with `meta_model`
vllm_batch_sizes  lists the batch sizes at which a layer of `vllm-moe` is tuned
vllm_model        reads that layer from `--model`'s config
suites            lists the shapes of `tuner bench`
"""
