"""A model's vision encoder with its projector: from an image to a feature for each of its tokens.

Each image is encoded by itself, so its features depend on no batch. Ranks then run the encoder
different numbers of times, which ZeRO-3's hooks would not allow. So it runs as a copy of its
modules that has no hooks. A trained one shares the model's parameters. A frozen one needs no other
rank: if its parameters are sharded, it has whole ones of its own.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.engine import patches
from rlhf.errors import RLHFError
from rlhf.images.table import ModelImage
from rlhf.kernels.choose import choose_backend
from rlhf.models.classes import refusing_on_failure, text_body
from rlhf.models.install.options import BodyOptions
from rlhf.models.install.probe import dtype_of
from rlhf.models.install.setup import recompute_blocks
from rlhf.models.vision.cache import FeatureCache, cache_for
from rlhf.precision.dtypes import to_device


class Encoder:
    """Make it before the model's engine, which adds the hooks."""

    def __init__(self, module: Any, options: BodyOptions) -> None:
        self._body, self._device = text_body(module), options.device
        self.is_trained = bool(options.tuning and options.tuning.vision)
        self.is_exact = False  # whether the number of threads must have no say
        self._model = copy_of_encoder(module, self._parameter)
        if self.is_trained:
            self._gate = module.vision_gate = _Gate()
            patches.gather_during(self._gate, list(self._model.parameters()))
            if options.gradient_checkpointing:
                recompute_blocks(self._model)

    def __call__(self, images: Sequence[ModelImage]) -> Tensor:
        """[tokens, K·H] the images' features, end to end. K is 1 plus Qwen3-VL's deepstack layers.

        If it is trained, every rank has to call it once in every pass, with or without images.
        """
        if self.is_trained:
            return self._gate(lambda: self._with_gradients(images))
        return torch.cat([self._frozen(image) for image in images])

    def _parameter(self, own: nn.Parameter) -> nn.Parameter:
        if self.is_trained or not patches.is_sharded(own):
            return own
        with patches.made_whole(own):
            return nn.Parameter(own.detach().to("cpu", copy=True), requires_grad=False)

    def _with_gradients(self, images: Sequence[ModelImage]) -> Tensor:
        zero = _ZeroOf.apply(*self._model.parameters())
        none = zero.new_empty((0, self._body.config.hidden_size))
        return torch.cat([self._encode(image) for image in images] or [none]) + zero

    @torch.no_grad()
    def _frozen(self, image: ModelImage) -> Tensor:
        found = self._cache.get(image.key)
        if found is not None:
            return to_device(found, self._device)
        features = self._encode(image)
        self._cache.add(image.key, features.cpu())
        return features

    @cached_property
    def _cache(self) -> FeatureCache:
        return cache_for(self._placed, self._device, self.is_exact)

    @cached_property
    def _placed(self) -> Any:
        """What the copy doesn't share with the model goes to the device with the first image."""
        for parameter in () if self.is_trained else self._model.parameters():
            parameter.data = parameter.data.to(self._device, dtype_of(self._body))
        for buffer in self._model.buffers():
            buffer.data = buffer.data.to(self._device)
        return self._model

    def _encode(self, image: ModelImage) -> Tensor:
        model, dtype = self._placed, dtype_of(self._body)
        inputs = {
            name: to_device(x.to(dtype) if x.is_floating_point() else x, self._device)
            for name, x in image.tensors().items()
        }
        with ExitStack() as stack:
            stack.enter_context(refusing_on_failure(model.config, f"encoding {image.file.path}"))
            if mode := choose_backend(self._device, dtype, fast=False).function_mode():
                stack.enter_context(mode)
            if self.is_exact and self._device.type == "cpu":
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)
            output = model.get_image_features(**inputs, return_dict=True)
        layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        # Depending on the family, each is a tensor or a list with one for each image.
        features = torch.cat([x if isinstance(x, Tensor) else x[0] for x in layers], -1)
        if features.shape[:-1].numel() != image.tokens:
            raise RLHFError(
                f"{model.config.name_or_path} gives {features.shape[:-1].numel()} features for "
                f"{image.file.path}, and the processor gave it {image.tokens} tokens."
            )
        return features.flatten(0, -2)


def copy_of_encoder(module: Any, parameter: Callable[[nn.Parameter], nn.Parameter]) -> Any:
    """The model's base without its text model. Its parameters are what `parameter` returns."""
    base, body = module.base_model, text_body(module)
    parts = [part for part in base.children() if part is not body]
    known = {id(x): parameter(x) for part in parts for x in part.parameters()}
    return copy.deepcopy(base, {id(body): None, **known})


class _Gate(nn.Module):
    """ZeRO-3 keeps the whole encoder gathered while this module runs."""

    def forward(self, encode: Callable[[], Tensor]) -> Tensor:
        return encode()


class _ZeroOf(torch.autograd.Function):
    """A 0 that gives each parameter a gradient of zeros, last in the backward pass.

    So the gradients are complete in the same order on every rank, also on one that has no image,
    and ZeRO reduces them in that order.
    """

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.shapes = [x.shape for x in parameters]
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        zero = torch.zeros_like(upstream)
        return tuple(zero.expand(shape) for shape in ctx.shapes)
