"""The tokenizer and the detokenizer as OpenVINO models, built from the ops of openvino-tokenizers."""
