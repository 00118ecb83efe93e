"""Fetches the Hugging Face models that tests compare with. `make references` runs this."""

from huggingface_hub import snapshot_download

if __name__ == "__main__":
    for name in ("EleutherAI/pythia-14m", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        snapshot_download(name, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"])
