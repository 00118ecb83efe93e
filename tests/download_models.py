"""Fetches the Hugging Face models that tests compare with. `make references` runs this."""

from huggingface_hub import snapshot_download

if __name__ == "__main__":
    snapshot_download("EleutherAI/pythia-14m", allow_patterns=["*.json", "*.safetensors"])
    snapshot_download("EleutherAI/pythia-70m", allow_patterns=["*.json"])
