"""Writes a tokenizer so that AutoTokenizer gives the run's tokens, in both transformers 4 and 5.

The tokenizer's original files are copied unchanged wherever that gives the right tokens.
"""

from __future__ import annotations

import json
import tempfile
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tokenizers

from raynpu.data.text.tokenizing.fingerprint import encode_each, probe_texts
from raynpu.data.text.tokenizing.tokenizer import Tokenizer, auto_tokenizer, family_in, read_files

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_BACKEND = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
# This class takes tokenizer.json as it is, and every release of transformers has it.
_GENERAL_CLASS = "PreTrainedTokenizerFast"
_INPUTS = ["input_ids", "attention_mask"]


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> bool:
    """Writes the tokenizer's files, and returns whether AutoTokenizer then gives the run's tokens.

    AutoTokenizer also takes into account any config.json that is in the folder.
    """
    files = _portable(tokenizer.files or _as_saved(tokenizer), tokenizer)
    # Releases of transformers may read the same files differently, but each reads an exact copy as the original.
    is_as_published = files == tokenizer.files
    _write(files, folder)
    reader = _reader_of(folder)
    if reader is None or reader.chat_template != tokenizer.as_hf_tokenizer.chat_template:
        files = _with_template(files, tokenizer.as_hf_tokenizer.chat_template)
        _write(files, folder)
    if _hf_tokenizer_matches(reader, tokenizer) and (is_as_published or _tokenizer_json_matches(files, tokenizer)):
        return True
    if not _tokenizer_json_matches(files, tokenizer):
        files = files | {_BACKEND: tokenizer.backend.to_str(pretty=True).encode()}
    _write(_for_general_class(files, tokenizer), folder)
    return loads_same_tokenizer(folder, tokenizer)


def loads_same_tokenizer(folder: Path, tokenizer: Tokenizer) -> bool:
    """Returns whether AutoTokenizer loads the folder as a tokenizer that is equivalent to `tokenizer`."""
    return _hf_tokenizer_matches(_reader_of(folder), tokenizer)


def save_without_model(tokenizer: Tokenizer, folder: Path) -> None:
    """Writes a copy that `load_tokenizer` reads as it read the original, with the model family if that mattered."""
    if tokenizer.family:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps({"model_type": tokenizer.family}))
        if save_tokenizer(tokenizer, folder):
            return
        (folder / "config.json").unlink()
    save_tokenizer(tokenizer, folder)


def _as_saved(tokenizer: Tokenizer) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="raynpu-") as folder:
        tokenizer.as_hf_tokenizer.save_pretrained(folder)
        return read_files(folder)


def _write(files: dict[str, bytes], folder: Path) -> None:
    for name in read_files(str(folder)).keys() - files.keys():
        (folder / name).unlink()
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _settings(files: dict[str, bytes]) -> dict[str, Any]:
    return dict(json.loads(files.get(_SETTINGS, b"{}")))


def _with_settings(files: dict[str, bytes], settings: dict[str, Any]) -> dict[str, bytes]:
    if settings == _settings(files):
        return files
    return files | {_SETTINGS: (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode()}


def _portable(files: dict[str, bytes], tokenizer: Tokenizer) -> dict[str, bytes]:
    """Rewrites the settings that only transformers 5 writes, and that transformers 4 fails on."""
    settings = _settings(files)
    # `auto_map` names custom code, which is not copied.
    settings.pop("auto_map", None)
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if settings.get("tokenizer_class") == "TokenizersBackend":
        settings = _of_general_class(settings, tokenizer)
    return _with_settings(files, settings)


def _of_general_class(settings: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    # Without this, transformers 4 gives token types, which `generate` refuses.
    settings = {"model_input_names": _INPUTS} | settings | {"tokenizer_class": _GENERAL_CLASS}
    # transformers 4 puts this setting, or its default of false, in the place of tokenizer.json's.
    if (adds_space := getattr(tokenizer.backend.pre_tokenizer, "add_prefix_space", None)) is not None:
        settings["add_prefix_space"] = adds_space
    return settings


def _for_general_class(files: dict[str, bytes], tokenizer: Tokenizer) -> dict[str, bytes]:
    """Switches the files to PreTrainedTokenizerFast.

    The settings gain the special tokens that the family's class would supply, and lose what tokenizer.json states.
    """
    settings = _of_general_class(_settings(files), tokenizer)
    for name in ("add_bos_token", "add_eos_token"):
        settings.pop(name, None)
    named = {name: token for name, token in _named_tokens(tokenizer).items() if settings.get(name) is None}
    return _with_settings(files, settings | named)


def _with_template(files: dict[str, bytes], template: str | None) -> dict[str, bytes]:
    """Returns the files with this chat template, stored where they kept theirs."""
    if not isinstance(template, str):
        return files
    settings = _settings(files)
    others = {name: content for name, content in files.items() if "chat_template" not in name}
    if "chat_template" in settings:
        return _with_settings(others, settings | {"chat_template": template})
    return others | {_TEMPLATE: template.encode()}


def _reader_of(folder: Path) -> PreTrainedTokenizerFast | None:
    """Returns the tokenizer that AutoTokenizer loads from the folder, or None if it fails."""
    try:
        return auto_tokenizer(str(folder), family_in(str(folder)))
    except Exception:  # The family's own class may want other files, or another library.
        return None


def _named_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    return {
        name: token for name, token in tokenizer.as_hf_tokenizer.special_tokens_map.items() if isinstance(token, str)
    }


def _backend_matches(backend: tokenizers.Tokenizer, tokenizer: Tokenizer) -> bool:
    backend.no_padding()
    backend.no_truncation()
    texts = probe_texts(tokenizer.backend)
    if tokenizer.is_bytes:
        # Some families compose accents first, and bytes spell the result as well.
        texts = [unicodedata.normalize("NFC", text) for text in texts]
    return (
        encode_each(backend, texts) == encode_each(tokenizer.backend, texts)
        and backend.get_vocab().items() >= tokenizer.backend.get_vocab().items()
        and backend.encode("").ids == tokenizer.backend.encode("").ids
    )


def _tokenizer_json_matches(files: dict[str, bytes], tokenizer: Tokenizer) -> bool:
    """Returns whether tokenizer.json gives the tokenizer's tokens by itself."""
    return _BACKEND in files and _backend_matches(tokenizers.Tokenizer.from_buffer(files[_BACKEND]), tokenizer)


def _hf_tokenizer_matches(reader: PreTrainedTokenizerFast | None, tokenizer: Tokenizer) -> bool:
    backend = getattr(reader, "backend_tokenizer", None)
    if reader is None or backend is None or not _backend_matches(backend, tokenizer):
        return False
    return bool(reader.special_tokens_map.items() >= _named_tokens(tokenizer).items())
