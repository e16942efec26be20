"""Fine-tuning with LoRA, through the same families that generate text."""
