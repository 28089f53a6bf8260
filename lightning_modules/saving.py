"""Saving and loading a method's generator.

A method is a LightningModule that trains a model. Its generator is the part that replies at inference.

If unmodified ("stock") `transformers` code reproduces the generator's outputs, the generator is saved alone
and loads without its method. Any other generator is called custom. It is saved with all of its method's
weights, and loading it runs the method's constructor again.

A `probe` is any small batch, on which two generators' outputs are compared.
"""

import io
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor, nn
from transformers import AutoConfig

from datamodules.batch import Batch, Padded
from datamodules.tokens.tokenizer import DialogueTokenizer
from lightning_modules.backbones.backbone import Backbone, StockBackbone
from lightning_modules.backbones.causal import Causal
from lightning_modules.backbones.encoder_decoder import EncoderDecoder
from lightning_modules.backbones.lora import (
    adapter_layers,
    base_weights,
    has_adapters,
    merged,
    merged_weights,
)
from lightning_modules.backbones.rebuilding import (
    as_backbone,
    backbone_kind,
    config_text,
    model_config,
    model_with_weights,
    weightless_model,
)
from lightning_modules.inference.generator import Generator
from lightning_modules.inference.seeding import seeded
from lightning_modules.model_spec import ModelSpec, saved_class
from lightning_modules.settings import DecodeSettings, LoraSettings
from lightning_modules.training.checkpoint_files import read_checkpoint
from retort_core.errors import UserError
from retort_core.hub import loading

_SHORT_REPLY = DecodeSettings(min_tokens=3, max_tokens=3)


def generator_checkpoint(method: Any, probe: Batch, step: int) -> dict[str, Any]:
    """Return the contents of best.ckpt. The key `blueprint` holds the method's `ModelSpec`."""
    generator, spec = method.configure_generator(), method.spec
    if not is_stock(generator, move_data_to_device(probe, method.device)):
        return {"state_dict": method.state_dict(), "step": step, "blueprint": spec.saved()}
    checkpoint = plain_checkpoint(generator)
    stock = _stock_backbone(checkpoint, generator.tokenizer)
    stock_spec = replace(spec, lora=LoraSettings()).with_backbone_metadata(stock).saved()
    return checkpoint | {"step": step, "blueprint": stock_spec}


def plain_checkpoint(backbone: StockBackbone) -> dict[str, Any]:
    """Return a checkpoint of the `transformers` model alone, with any LoRA adapters merged."""
    return {"config": config_text(backbone.model), "state_dict": merged_weights(backbone.model)}


def needs_method(checkpoint: Mapping[str, Any]) -> bool:
    """Return whether the checkpoint holds a whole method's weights, and not a stock model alone."""
    return "config" not in checkpoint


def load_backbone(path: Path, tokenizer: DialogueTokenizer) -> StockBackbone:
    checkpoint = read_checkpoint(path)
    if needs_method(checkpoint):
        raise UserError(f"{path} contains a custom generator, but run.json describes a standard model.")
    return _stock_backbone(checkpoint, tokenizer)


def load_exported_backbone(folder: Path, tokenizer: DialogueTokenizer) -> StockBackbone:
    """Load the model that `retort export` saved. The folder is untrusted, so no custom code is run."""
    with loading(str(folder)):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model = backbone_kind(config).auto_class.from_pretrained(
            folder,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            use_kernels=False,
            use_safetensors=True,
        )
    return as_backbone(model, tokenizer).eval()


def _stock_backbone(checkpoint: Mapping[str, Any], tokenizer: DialogueTokenizer) -> StockBackbone:
    model = model_with_weights(model_config(checkpoint["config"]), checkpoint["state_dict"])
    return as_backbone(model, tokenizer).eval()


def load_method(path: Path, method_class: type, strict: bool = True) -> Any:
    """Rebuild a method from a checkpoint, as an instance of `method_class` or of a subclass."""
    checkpoint = read_checkpoint(path)
    if "blueprint" not in checkpoint:
        raise UserError(
            f"{path} does not record how to build its method. If the checkpoint belongs to a run, open the "
            "run with TrainedRun, or fine-tune it with model.pretrained=RUN."
        )
    if checkpoint.get("omits_frozen"):
        raise UserError(
            f"{path} contains only the weights that LoRA trains, and is meant for resuming. Load the run's "
            "best.ckpt instead."
        )
    saved, weights = checkpoint["blueprint"], checkpoint["state_dict"]
    if needs_method(checkpoint):
        method_class = saved_class(saved, method_class)
    else:
        weights = {f"backbone.model.{name}": weight for name, weight in weights.items()}
    with torch.random.fork_rng([]):
        method = ModelSpec.restored(saved, method_class).rebuild()
    advice = (
        ""
        if needs_method(checkpoint)
        else " The checkpoint contains the generator alone. Load it with Seq2Seq."
    )
    load_weights(method, weights, f"{path} does not fit {method_class.__name__}.{advice}", strict)
    if "global_step" in checkpoint:  # a Trainer saved it, so the method's `on_save_checkpoint` has run
        method.on_load_checkpoint(checkpoint)
    return method


def load_weights(method: nn.Module, weights: Mapping[str, Any], problem: str, strict: bool = True) -> None:
    """Load the weights. If they do not fit, raise a UserError whose message starts with `problem`."""
    try:
        method.load_state_dict(weights, strict)
    except RuntimeError as error:
        raise UserError(f"{problem} {str(error).splitlines()[1].strip()[:300]}") from error


def reopening_fault(method: Any, probe: Batch) -> str | None:
    """Return why a saved and reloaded custom generator would behave differently, or None if it would not."""
    stream = io.BytesIO()
    try:
        torch.save(method.state_dict(), stream)
        stream.seek(0)
        weights = torch.load(stream, map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        return "The method's state_dict contains objects other than tensors and plain values."
    try:
        copy = ModelSpec.restored(method.spec.saved(), type(method)).rebuild()
        load_weights(copy, weights, "The method's constructor alone does not create all of its weights.")
        probe = move_data_to_device(probe, method.device)
        expected = _probe_log_probabilities(method.configure_generator(), probe)
        same = _all_close(
            expected, _probe_log_probabilities(copy.to(method.device).configure_generator(), probe)
        )
    except Exception as error:  # user code may use an attribute that the checkpoint does not restore
        return str(error) if isinstance(error, UserError) else f"The reloaded copy fails with {error!r}."
    return (
        None
        if same
        else "The generator depends on state that is neither a parameter nor a buffer of the method."
    )


def training_only_parameters(method: Any, probe: Batch) -> int:
    """Count the parameters that are outside the generator and do not affect its scores."""
    generator = method.configure_generator()
    inside = set(generator.parameters())
    outside = [parameter for parameter in method.parameters() if parameter not in inside]
    trained, used_by_generator = [parameter for parameter in outside if parameter.requires_grad], 0
    if trained:
        with _probing(generator, probe):
            score = generator.score(probe).sum()
        gradients = torch.autograd.grad(score, trained, allow_unused=True) if score.requires_grad else ()
        used_by_generator = sum(gradient.numel() for gradient in gradients if gradient is not None)
    return sum(parameter.numel() for parameter in outside) - used_by_generator


@torch.no_grad()
def passes_decoding_check(generator: Generator, probe: Batch) -> bool:
    """Return False if a backbone's teacher forcing and its decoding give different probabilities."""
    if not isinstance(generator, Backbone) or type(generator).score is not Backbone.score:
        return True
    if not generator.scores_as_it_decodes:  # the two differ by design, as in the NEXUS method
        return True
    with _probing(generator, probe):
        replies = [best for best, *_ in generator.candidates(probe, _SHORT_REPLY, 1)]
    target = Padded.of([np.array(reply.ids) for reply in replies], generator.layout.pad)
    forward = replace(probe.forward, target=move_data_to_device(target, probe.forward.prefix.device))
    with _probing(generator, probe):
        scores = generator.score(replace(probe, forward=forward))
    return np.allclose(scores.tolist(), [reply.log_probability for reply in replies], atol=1e-2)


def is_stock(generator: Generator, probe: Batch) -> bool:
    """Return whether stock `transformers` code gives the same probabilities, with any adapters merged."""
    if not isinstance(generator, StockBackbone) or type(generator) not in (EncoderDecoder, Causal):
        return False
    model = generator.model
    config = model_config(config_text(model))
    if _shapes(base_weights(model)) != _shapes(weightless_model(config).state_dict()):
        return False
    # Merging adapters adds rounding errors, which may change a decoded reply. So with adapters, only the
    # teacher-forced scores are compared, and with a looser tolerance.
    roughly = has_adapters(model)
    expected = _probe_log_probabilities(generator, probe, with_replies=not roughly)
    with merged(adapter_layers(model)):
        stock = as_backbone(model_with_weights(config, base_weights(model)), generator.tokenizer)
        actual = _probe_log_probabilities(
            stock.to(probe.forward.prefix.device), probe, with_replies=not roughly
        )
    return _all_close(expected, actual, roughly)


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: getattr(weight, "shape", None) for name, weight in weights.items()}


@torch.no_grad()
def _probe_log_probabilities(generator: Generator, probe: Batch, with_replies: bool = True) -> list[float]:
    with _probing(generator, probe):
        scores = generator.score(probe).tolist()
        replies = generator.candidates(probe, _SHORT_REPLY, 1) if with_replies else []
    return [*scores, *(best.log_probability for best, *_ in replies)]


def _all_close(expected: list[float], actual: list[float], roughly: bool = False) -> bool:
    return np.allclose(expected, actual, rtol=1e-3 if roughly else 1e-6, atol=1e-5, equal_nan=True)


@contextmanager
def _probing(generator: Generator, probe: Batch) -> Iterator[None]:
    """Run the block in eval mode, with a fixed seed and without compilation."""
    modes = {module: module.training for module in generator.modules()}
    generator.eval()
    try:
        with seeded(probe.forward.prefix.device, 0), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
