"""What invented models are made of: seeded weights, a byte alphabet and a chat template."""

import re
import zlib

import numpy as np

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def byte_alphabet() -> list[str]:
    """The 256 printable stand-ins that byte-level BPE uses for bytes."""
    plain = [*range(33, 127), *range(161, 173), *range(174, 256)]
    shifted = [b for b in range(256) if b not in plain]
    return [chr(b) if b in plain else chr(256 + shifted.index(b)) for b in range(256)]


def weight(name: str, shape: list[int], seed: int) -> np.ndarray:
    """Values for one tensor; `shape` is in NumPy order."""
    noise = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
    if re.search(r"ssm_a(\.|$)", name):
        return -0.05 - 0.3 * np.abs(noise)
    if "rope_f" in name:
        return 1 + np.abs(noise)
    if name.endswith(".bias") or "exp_probs_b" in name:
        return 0.1 * noise
    if "norm" in name or "scale" in name:
        return 1 + 0.1 * noise
    if name == "token_embd.weight":
        return 0.2 * noise
    if sum(n > 1 for n in shape) < 2:
        return 0.5 * noise
    return noise / np.float32(np.sqrt(shape[-1]))
