"""Fetches the Hugging Face models that tests compare with. `make references` runs this."""

import sys

from huggingface_hub import hf_hub_download, model_info
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

MODELS = ("EleutherAI/pythia-14m", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct")
# The weights come last, since tests take them as the sign of a whole model.
FILES = (
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "model.safetensors",
)


def download(name):
    """File by file, as transformers does it: not every mirror has the listing that `snapshot_download` asks for."""
    present = {file.rfilename for file in model_info(name).siblings}
    for file in FILES:
        if file in present:
            hf_hub_download(name, file)


if __name__ == "__main__":
    for name in MODELS:
        try:
            download(name)
        except (HfHubHTTPError, EntryNotFoundError) as error:
            print(f"Warning: {name} is not available, so the tests that need it will skip: {error}", file=sys.stderr)
