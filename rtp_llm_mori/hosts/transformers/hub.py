"""A model's files, in a folder or on the Hub."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import EntryNotFoundError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
# Where some exporters describe their quantisation, and the method that each file stands for.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"


class ModelFiles:
    """The small files are fetched at once, and the weights only when asked for."""

    def __init__(self, name_or_path: str | os.PathLike[str]) -> None:
        self.name = os.path.expanduser(name_or_path)
        if not self.name.strip():
            raise ValueError("the model's name is empty; pass a model's folder or its name on the Hub")
        self.folder = Path(self.name)
        self._on_hub = not self.folder.is_dir()
        if self.folder.is_file():
            raise NotADirectoryError(f"{self.name} is a file; pass the folder that holds {CONFIG} and the weights")
        if self._on_hub and self.name.startswith(("/", ".", "~")):
            raise FileNotFoundError(f"there is no folder {self.name}; pass a model's folder or its name on the Hub")
        if self._on_hub:
            with self._downloading():
                # The folder is named after its commit, which keeps later files to the same one.
                self.folder = Path(hf_hub_download(self.name, CONFIG)).parent
                for optional in (GENERATION_CONFIG, _INDEX, *SIDE_FILES):
                    with suppress(EntryNotFoundError):
                        hf_hub_download(self.name, optional, revision=self.folder.name)
        if not self.has(CONFIG):
            raise FileNotFoundError(f"{self.name} has no {CONFIG}; pass a model saved by Transformers")

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / file).read_bytes(), object_hook=_untag_float)
        except ValueError as error:
            raise ValueError(f"{self.folder / file} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{self.folder / file} holds a {type(content).__name__}; it must hold a JSON object")
        return content

    def config_files(self) -> list[Path]:
        """Those that say what the weights mean."""
        return [self.folder / file for file in (CONFIG, *SIDE_FILES) if self.has(file)]

    def weight_files(self) -> list[Path]:
        """A single file wins over an index, as in Transformers."""
        files = [_SINGLE_FILE]
        if self.has(_INDEX) and not self.has(_SINGLE_FILE):
            files = sorted(set(self.read_json(_INDEX).get("weight_map", {}).values()))
            if not files:
                raise ValueError(f"{self.folder / _INDEX} has no weight_map; download it again")
        if self._on_hub and not all(map(self.has, files)):
            with self._downloading():
                snapshot_download(self.name, revision=self.folder.name, allow_patterns=files)
        if missing := [file for file in files if not self.has(file)]:
            raise FileNotFoundError(f"{self.name} lacks {', '.join(missing)}; all weights must be there as safetensors")
        return [self.folder / file for file in files]

    @contextmanager
    def _downloading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise FileNotFoundError(f"{self.name} is not a folder, and the Hub did not supply it: {reason}") from error


def config_sections(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """A config, and then its language model's if it nests one."""
    nested = (settings.get(key) for key in ("text_config", "llm_config", "ffn_config"))
    return [settings, *(section for section in nested if isinstance(section, dict))]


def _untag_float(entry: dict[str, Any]) -> Any:
    """Transformers saves infinities as {"__float__": "Infinity"}."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry
