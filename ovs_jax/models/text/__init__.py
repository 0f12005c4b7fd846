"""Text encoders, tokenizers and prompts, and the cache of class embeddings."""
