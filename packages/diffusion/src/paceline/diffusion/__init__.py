"""Fine-tuning for diffusion language models. This version has no public names."""
