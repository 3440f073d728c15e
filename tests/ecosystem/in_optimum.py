"""Runs in the environment that has Optimum and PyTorch. Reads jobs as JSON, and prints each one's greedy text."""

import json
import sys

from optimum.intel import OVModelForCausalLM
from transformers import AutoTokenizer


def generate(folder, prompts, new_tokens, properties):
    model = OVModelForCausalLM.from_pretrained(folder, ov_config=properties)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
    return tokenizer.batch_decode(tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def outcome(job):
    try:
        return generate(**job)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    print(json.dumps({name: outcome(job) for name, job in json.load(sys.stdin).items()}))
