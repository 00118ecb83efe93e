"""Low-rank adapters, through peft. docs/lora.md describes them."""
