"""A tiny config for each architecture, which uses all of it that a GGUF file can state."""

WINDOW = {"sliding_window": 7}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "tie_word_embeddings": True, **WINDOW}
ARCHITECTURES = {
    "mistral": {"head_dim": 16, **WINDOW},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "gemma2": {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0, **GEMMA},
    "gemma3_text": {
        "num_hidden_layers": 6,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
        **GEMMA,
    },
    "gpt2": {"tie_word_embeddings": True},
}
