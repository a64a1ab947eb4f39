"""Parts for any training loop: scores, generators, fingerprints and determinism."""
