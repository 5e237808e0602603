"""An adapted model's `generate`: which calls it serves, and what its ways must agree with."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from transformers import (
    Cache,
    GenerationConfig,
    GenerationMixin,
    MaxLengthCriteria,
    StoppingCriteriaList,
)

from ..._patches import catch_sizes
from ..._tensor.tensor import JaggedTensor
from ..._tensor.validate import host_lengths
from .call import MASK, extremes_of, sample_of
from .check import is_close, is_telling, tolerance
from .context import Inside, current
from .decoding import Loop, OneByOne, Request, Usual, alone
from .forward import is_sharded
from .growing import StepFailed
from .ladder import Differs, Way
from .limits import rescales_beyond, sides_of
from .methods import Method
from .rules import Forced
from .streams import Stream
from .tasks import state_of

_STEPS = 3  # of a check
_ARGUMENTS = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]
# With any of these, transformers runs another loop than the one for greedy search and sampling.
_OTHER_LOOPS = (
    "assistant_early_exit",
    "assistant_model",
    "constraints",
    "custom_generate",
    "dola_layers",
    "force_words_ids",
    "penalty_alpha",
    "prompt_lookup_num_tokens",
    "synced_gpus",
    "token_healing",
    "use_mtp",
)
# With any of these, the caller or a second pass of the model needs the usual cache.
_USUAL_CACHE = (
    "cache_implementation",
    "guidance_scale",
    "prefill_chunk_size",
    "return_dict_in_generate",
)


class _Task:
    retries: type[Exception] = StepFailed

    def __init__(self, request: Request) -> None:
        self.call, self.model = request, request.model
        self.name = f"{type(self.model).__name__}.generate"
        self.is_jagged = request.ids.is_nested
        self.lengths = (
            host_lengths(request.ids) if self.is_jagged else request.options[MASK].sum(1)
        ).tolist()
        self.loop_obstacle, self.cache_obstacle = self._loop_obstacle(), self._cache_obstacle()

    def _loop_obstacle(self) -> str | None:
        request = self.call
        if (request.setting("num_beams") or 1) > 1:
            return "beam search is not packed"
        for name in _OTHER_LOOPS:
            if request.setting(name):
                return f"{name} is set"
        if request.setting("cache_implementation") == "paged":
            return "its cache is paged"
        new = request.setting("max_new_tokens")
        reach = max(self.lengths) + (new or 20)  # transformers' default
        reach = reach if new else max(reach, request.setting("max_length") or 0)
        if reach > rescales_beyond(self.model.config):
            return "its rotary embedding depends on the longest sequence of a batch"
        return "its weights are sharded over several ranks" if is_sharded(self.model) else None

    def _cache_obstacle(self) -> str | None:
        request = self.call
        for name in _USUAL_CACHE:
            if request.setting(name):
                return f"{name} is set"
        if request.setting("use_cache") is False:
            return "use_cache is off"
        for name, value in request.options.items():
            is_per_token = name in (MASK, "token_type_ids") or name.endswith("_token_id")
            if isinstance(value, Tensor | Cache) and not is_per_token:
                return f"{name} is given"
        if self.is_jagged and MASK in request.options:
            return f"{MASK} has zeros"
        # As for PEFT's soft prompts, which add tokens of their own.
        if "prepare_inputs_for_generation" in vars(self.model):
            return "prepare_inputs_for_generation has been replaced"
        return None

    def key(self) -> Hashable:
        shape = (
            len(set(self.lengths)) > 1,
            sides_of(self.model.config, (min(self.lengths), max(self.lengths))),
        )
        tensors = frozenset(k for k, v in self.call.options.items() if isinstance(v, Tensor))
        obstacles = self.loop_obstacle, self.cache_obstacle
        return self.is_jagged, shape, tensors, obstacles, state_of(self.model)

    def extremes(self) -> list[float]:
        return extremes_of(self.lengths, max(self.lengths))

    @property
    def cause(self) -> str:
        return self.loop_obstacle or self.cache_obstacle or ""

    def ways(self) -> list[Way]:
        ways: list[Way] = []
        if not self.cause and not self.model.config.is_encoder_decoder:
            ways += [Loop(packs=True, fuses=True), Loop(packs=True)]
        if not self.is_jagged:
            return [*ways, Usual()]
        if not self.loop_obstacle:
            ways.append(Loop(packs=False))
            if self.model.config.is_encoder_decoder:  # whose decoder has no padding
                ways[-1].shortfall = None
        return [*ways, OneByOne()]

    def _sample(self) -> Request:
        request, batch = self.call, len(self.lengths)
        rows = sample_of([self.lengths], list(range(batch)))

        options: dict[str, Any] = {
            name: x[rows]
            for name, x in request.options.items()
            if isinstance(x, Tensor) and x.dim() > 1 and len(x) == batch
        }
        config = GenerationConfig(
            max_new_tokens=_STEPS, do_sample=False, num_beams=1, num_return_sequences=1
        )
        config.update(
            **{name: request.setting(name) for name in ("use_cache", "decoder_start_token_id")}
        )
        config.return_dict_in_generate = False
        options["generation_config"] = config
        return dataclasses.replace(request, ids=request.ids[rows], options=options)

    def checker(self) -> Callable[[Way], bool]:
        sample, share = self._sample(), tolerance(self.model)
        tokens = [int(sample.ids[-1][-1]), 1, 2]  # one for each step

        def own_logits(ids: Tensor, options: dict[str, Any]) -> Tensor:
            forced = Forced(tokens)

            def loop(
                model: Any,
                input_ids: Tensor,
                generation_config: Any,
                logits_processor: Any,
                stopping_criteria: Any,
                **arguments: Any,
            ) -> Any:
                stops = StoppingCriteriaList([MaxLengthCriteria(input_ids.size(1) + _STEPS)])
                return type(model)._sample(
                    model, input_ids, forced, stops, generation_config, **arguments
                )

            with Inside():
                sample.own(ids, **options, custom_generate=loop)
            return torch.stack(forced.logits, 1)

        if self.is_jagged:
            want = torch.cat([own_logits(*alone(sample, row)) for row in range(len(sample.ids))])
        else:
            want = own_logits(sample.ids, sample.options)

        def check(way: Way) -> bool:
            forced = Forced(tokens)
            way.run(dataclasses.replace(sample, forced=forced))
            got = torch.stack(forced.logits, 1)
            if not is_close(got.flatten(0, 1), want.flatten(0, 1), share):
                of = "each prompt alone" if self.is_jagged else "the padded call"
                raise Differs(f"packed, its logits differ from those of {of}")
            return is_telling({"logits": want})

        return check


class Generate(Method):
    name = "generate"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        request = None if current.is_inside or not self.is_on else self._request(args, kwargs)
        if request is None:
            return self.own(*args, **kwargs)
        catch_sizes()
        return self.ladder.run(_Task(request))

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request | None:
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        names = [name for name in ("inputs", "input_ids") if given.get(name) is not None]
        if len(names) != 1 or len(given) != len(args) + len(kwargs):
            if any(isinstance(value, JaggedTensor) for value in given.values()):
                raise NotImplementedError(
                    f"generate: expected jagged prompts as input_ids, but got {sorted(given)}"
                )
            return None
        ids, mask = given[names[0]], given.get(MASK)
        options = {
            name: value
            for name, value in given.items()
            # A setting of None overrides the model's generation config.
            if name not in ("inputs", "input_ids")
            and not (value is None and name in (*_ARGUMENTS, MASK))
        }
        if isinstance(ids, JaggedTensor):
            _check_prompts(ids, mask)
            if mask is not None and mask.all():
                del options[MASK]
        elif len(args) > 1 or not self._is_padded_left(ids, mask):
            return None
        takes_mask = MASK in inspect.signature(self.model.forward).parameters
        return Request(self.model, self.own, takes_mask, ids, options)

    def _is_padded_left(self, ids: Any, mask: Any) -> bool:
        if (
            self.model.config.is_encoder_decoder
            or type(mask) is not Tensor
            or type(ids) is not Tensor
        ):
            return False
        if (
            ids.dim() != 2
            or mask.shape != ids.shape
            or mask.numel() == 0
            or torch.compiler.is_compiling()
        ):
            return False
        stream = Stream(mask == 1)
        return (
            stream.has_padding
            and not stream.has_gaps
            and bool(stream.mask[:, -1].all())
            and bool((mask == stream.mask).all())
        )


def _check_prompts(ids: Tensor, mask: Any) -> None:
    if ids.dim() != 2 or ids.is_floating_point() or len(ids) == 0:
        raise ValueError(
            f"generate: expected token ids of shape (batch, j), but got {ids.dtype} "
            f"of shape {tuple(ids.shape)}"
        )
    if 0 in (lengths := host_lengths(ids).tolist()):
        raise ValueError(f"generate: no prompt may be empty, but prompt {lengths.index(0)} is")
    if mask is not None and not (isinstance(mask, JaggedTensor) and mask.shape == ids.shape):
        raise ValueError(
            f"generate: jagged prompts need a jagged {MASK} of their lengths or none, "
            f"but got shape {tuple(mask.shape)}"
        )
