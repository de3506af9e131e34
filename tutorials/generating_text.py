"""Generate text with a published language model: one build for the prompt and for each token.

It needs `pip install torch transformers`, and downloads 270 MB. The first run takes a few minutes.
Later ones find the kernels in your cache.

    python generating_text.py [bfloat16 | int8 | int4]
"""

import sys
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import searchpolicy as sp

NAME, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 40
weights = sys.argv[1] if sys.argv[1:] else None

tokenizer = AutoTokenizer.from_pretrained(NAME)
module = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)

# A call takes up to 64 new tokens, after up to 255 earlier ones.
sizes = {"sequence_length": (1, 64), "past_length": (0, 255)}
built = sp.import_model(module, sizes=sizes, weights=weights).build(on_miss="default")
print(f"Verified: {built.verified}")

chat = [{"role": "user", "content": "Why is the sky blue?"}]
text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
prompt = np.array([tokenizer.encode(text)])

# A state holds one conversation's keys and values. Each call adds to them in place.
state = built.new_state()
(logits,) = state.run(input_ids=prompt)
tokens, started = [int(logits[0, -1].argmax())], time.perf_counter()
while len(tokens) < NEW_TOKENS and tokens[-1] != tokenizer.eos_token_id:
    (logits,) = state.run(input_ids=np.array([tokens[-1:]]))
    tokens.append(int(logits[0, -1].argmax()))
print(tokenizer.decode(tokens))
print(f"{(len(tokens) - 1) / (time.perf_counter() - started):.0f} tokens a second")

# Rounded weights make another model, whose text may differ.
if weights is None:
    wanted = module.generate(torch.from_numpy(prompt), max_new_tokens=NEW_TOKENS, do_sample=False)
    assert tokens == wanted[0, prompt.shape[1] :].tolist()
    print("The tokens are those that PyTorch picks.")
