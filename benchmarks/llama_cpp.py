"""llama.cpp as a peer. It needs its programs on the PATH, as conda-forge's `llama.cpp` has them."""

import json
import subprocess
from pathlib import Path

import gguf

_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}


def _write(model, path: Path) -> None:
    """A Llama-shaped model of transformers' as a float32 GGUF file, with no tokenizer."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weights in model.named_parameters():
        writer.add_tensor(names.get_name(name, (".weight",)), weights.detach().float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantised_file(model, weights: str, folder: Path) -> Path:
    plain, path = folder / "float32.gguf", folder / f"{weights}.gguf"
    if not path.exists():
        if not plain.exists():
            _write(model, plain)
        subprocess.run(
            ["llama-quantize", plain, path, _TYPES[weights]], capture_output=True, check=True
        )
    return path


def seconds_a_token(path: Path, past: int, tokens: int, threads: int) -> float:
    """By llama-bench's own clock, for `tokens` steps after `past` positions."""
    flags = {"-m": path, "-p": 0, "-d": past, "-n": tokens, "-t": threads, "-r": 1, "-o": "json"}
    command = ["llama-bench", *(str(word) for pair in flags.items() for word in pair)]
    (result,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return 1 / result["avg_ts"]
