"""Pretrained models, named by a folder or by an id on the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import model_info, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx
from safetensors import SafetensorError

from retort_core.errors import UserError

# In transformers' order of preference. A repository often holds the same weights in both formats.
_WEIGHT_FORMATS = ("model*.safetensors", "pytorch_model*.bin")
_SECONDS_TO_CONNECT = 10


@contextmanager
def loading(name: str, name_prefix: str = "the model ") -> Iterator[None]:
    """Turn a failure to load the model `name` into a UserError: "Cannot load {name_prefix}{name}: ..."."""
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError, httpx.HTTPError) as error:
        # Use the whole message, because a gated model's access link comes after the first line.
        reason = " ".join(str(error).split())
        # Without a network, transformers reports files that are not cached as files that do not exist.
        if _needs_unreachable_hub(name):
            reason = (
                "it is not a folder, the Hugging Face Hub cannot be reached, and the cache has no usable "
                f"copy. Run `hf download {name}` on a machine with internet access. ({reason})"
            )
        raise UserError(f"Cannot load {name_prefix}{name}: {reason}") from error


def _needs_unreachable_hub(name: str) -> bool:
    if Path(name).is_dir():
        return False
    try:
        model_info(name, timeout=_SECONDS_TO_CONNECT)
    except (httpx.TransportError, OfflineModeIsEnabled):
        return True
    except (HfHubHTTPError, HFValidationError):  # the Hub answered, or the name is not a Hub id
        pass
    return False


def config_file(name: str, revision: str | None = None) -> Path:
    """Return the path of a model's config.json, downloading it if needed.

    If `name` is a folder, the path is returned even if the file does not exist.
    """
    if Path(name).is_dir():
        return Path(name, "config.json")
    from transformers.utils import cached_file  # slow to import

    with loading(name):
        if (path := cached_file(name, "config.json", revision=revision)) is None:
            raise FileNotFoundError("It has no config.json.")
    return Path(path)


def commit_of(name: str, revision: str | None = None) -> str | None:
    """Return the commit that a Hub model's branch or tag points to, or None for a folder."""
    return None if Path(name).is_dir() else config_file(name, revision).parent.name


def download(name: str, revision: str | None = None) -> None:
    """Cache a Hub model's config, tokenizer and weights for offline use. Do nothing for a folder."""
    if Path(name).is_dir():
        return
    from transformers import AutoTokenizer  # slow to import

    with loading(name):
        AutoTokenizer.from_pretrained(name, revision=revision)
        for weights in _WEIGHT_FORMATS:
            files = [weights, f"{weights}.index.json", "config.json", "generation_config.json"]
            if any(Path(snapshot_download(name, revision=revision, allow_patterns=files)).glob(weights)):
                return
        raise FileNotFoundError("Found no weights.")
