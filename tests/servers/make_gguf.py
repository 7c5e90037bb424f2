"""Write a tiny random-weight Llama GGUF that llama-server can load and stream from.

Usage: python make_gguf.py OUT.gguf [LAYERS]

Input of any kind tokenizes through byte fallback. Output is always plain ASCII words:
the output rows of byte and control tokens are zero, so they never reach the top-k.
Each token therefore streams as one chunk, and replies run to max_tokens.
"""

import string
import sys

import gguf
import numpy as np

HIDDEN, FFN, HEADS, CONTEXT = 256, 768, 4, 2048
TEMPLATE = (
    "{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def vocabulary() -> list[tuple[str, gguf.TokenType]]:
    """Return control tokens, 256 byte tokens, then letters and two-letter pieces."""
    kind, letters = gguf.TokenType, string.ascii_lowercase
    pieces = [*letters, *(a + b for a in letters for b in letters)]
    words = [*pieces, *("\u2581" + piece for piece in pieces), "\u2581"]
    return [
        ("<unk>", kind.UNKNOWN),
        ("<s>", kind.CONTROL),
        ("</s>", kind.CONTROL),
        *((f"<0x{byte:02X}>", kind.BYTE) for byte in range(256)),
        *((word, kind.NORMAL) for word in words),
    ]


def write(path: str, layers: int = 4) -> None:
    """Write the model to path; the same bytes on every run."""
    rng, vocab = np.random.default_rng(0), vocabulary()
    out = gguf.GGUFWriter(path, "llama")
    out.add_context_length(CONTEXT)
    out.add_embedding_length(HIDDEN)
    out.add_feed_forward_length(FFN)
    out.add_block_count(layers)
    out.add_head_count(HEADS)
    out.add_layer_norm_rms_eps(1e-5)
    out.add_tokenizer_model("llama")
    out.add_token_list([text for text, _ in vocab])
    out.add_token_types([kind for _, kind in vocab])
    out.add_token_scores([float(len(text)) for text, _ in vocab])
    out.add_chat_template(TEMPLATE)

    def matrix(name: str, rows: int, cols: int, keep: list[bool] | None = None) -> None:
        weights = rng.normal(0, cols**-0.5, (rows, cols))
        if keep is not None:
            weights *= np.array(keep)[:, None]
        out.add_tensor(f"{name}.weight", weights.astype(np.float32))

    printable = [kind == gguf.TokenType.NORMAL and text != "\u2581" for text, kind in vocab]
    matrix("token_embd", len(vocab), HIDDEN)
    matrix("output", len(vocab), HIDDEN, printable)
    out.add_tensor("output_norm.weight", np.full(HIDDEN, 4, np.float32))
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            out.add_tensor(f"blk.{layer}.{name}.weight", np.ones(HIDDEN, np.float32))
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            matrix(f"blk.{layer}.{name}", HIDDEN, HIDDEN)
        for name in ("ffn_gate", "ffn_up"):
            matrix(f"blk.{layer}.{name}", FFN, HIDDEN)
        matrix(f"blk.{layer}.ffn_down", HIDDEN, FFN)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    write(sys.argv[1], *map(int, sys.argv[2:]))
