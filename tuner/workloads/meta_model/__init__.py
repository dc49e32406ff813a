"""Runs a transformers model on the meta device, where tensors have sizes and no data, and records its calls of our ops.

__main__         the child process that `hf_model` starts, and its limits
passes           chooses the forward passes, adds their backward calls for training, and counts all: start here
build            builds the model from its config
like_llama       rewrites a config that transformers cannot build
recorder         records the calls, and answers reads of tensors that have no data
layers           runs only one of each kind of layer, and skips the experts that torch would run
recurrence       runs recurrent layers on a few tokens
tensor_parallel  turns the calls into those of one rank
quantisation     reads which GEMMs run in 8 bits
"""
