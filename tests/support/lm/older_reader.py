"""Run as a script under transformers 4: writes the tokens and logits that it gets from each folder."""

import json
import sys
from pathlib import Path

import torch
import transformers

TEXT = "Order 1990 of the day\n\n   cost  only 700 yuan, and it's PAID.\n" * 2
CHAT = [{"role": "user", "content": "What did it cost?"}]


def read(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    inputs = tokenizer(TEXT, return_tensors="pt")
    with torch.no_grad():
        logits = model(**{name: values[:, :60] for name, values in inputs.items()}, use_cache=False).logits
    facts = {
        "tokens": inputs.input_ids[0].tolist(),
        "inputs": sorted(inputs),
        "chat": tokenizer.chat_template and tokenizer.apply_chat_template(CHAT, tokenize=False),
        "ends": [tokenizer.eos_token_id, model.generation_config.eos_token_id],
        "missing": sorted(report["missing_keys"]),
    }
    return facts, logits


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.57."), transformers.__version__
    for folder in map(Path, sys.argv[1:]):
        facts, logits = read(folder)
        folder.with_suffix(".json").write_text(json.dumps(facts))
        torch.save(logits, folder.with_suffix(".pt"))
