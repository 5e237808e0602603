"""An adapted model's `generate`: which calls the packed loop serves, and what the others get."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from ..._patches import catch_sizes
from ..._scope.call import FINAL
from ..._tensor.tensor import JaggedTensor
from ..._tensor.validate import host_lengths
from .context import Setting, current
from .conventions import MASK
from .decoding import Decoding, StepFailed
from .each_prompt import generate_for_each
from .forward import is_sharded
from .limits import sides_of
from .methods import Method
from .padded import state_of
from .request import PER_TOKEN, Request, Unserved
from .streams import Stream
from .trial import Differs, Trial, described

_ARGUMENTS = list(inspect.signature(GenerationMixin.generate).parameters)[1:-1]


class Generate(Method):
    name = "generate"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        request = None if current.is_inside or not self.is_on else self._request(args, kwargs)
        if request is None:
            return self.own(*args, **kwargs)
        catch_sizes()
        is_jagged = request.ids.is_nested
        key = is_jagged, request.setting("use_cache"), state_of(self.model)
        cause = request.obstacle() or self.learned.routes.get(key)
        if is_sharded(self.model):
            cause = "its weights are sharded over several ranks"
        cause, lasts = cause or (None if is_jagged else self._mixes_padding(request)), False
        if cause is None:
            try:
                with Setting(is_padded=not is_jagged), torch.no_grad():
                    return Decoding(request, self.learned.refusals).run()
            except Unserved as error:
                cause, lasts = str(error), isinstance(error, StepFailed)
        output = (
            generate_for_each(request) if is_jagged else self.own(request.ids, **request.options)
        )
        if lasts:  # Only now is it certain that the failure was ours, and not the caller's.
            self.learned.routes[key] = cause
        self.warn(
            "generates for one prompt at a time" if is_jagged else "decodes on a padded cache",
            cause,
        )
        return output

    def _mixes_padding(self, request: Request) -> str | None:
        """If so, how. A trial on the most padded prompt tells."""
        lengths, width = request.lengths, request.ids.size(1)
        sides = sides_of(self.model.config, (min(lengths), width))
        key = sides, request.options.keys() & PER_TOKEN == set(), state_of(self.model)
        if key in self.learned.routes:
            cause: str | None = self.learned.routes[key]
            return cause
        row = lengths.index(min(lengths))
        given = {"input_ids": request.ids} | {
            name: x for name, x in request.options.items() if name in (MASK, *PER_TOKEN)
        }

        def first_logits(twin: Any, start: int) -> Tensor:
            one = {name: x.expand(len(lengths), -1)[row, None, start:] for name, x in given.items()}
            if "position_ids" in inspect.signature(twin.forward).parameters:
                one.setdefault("position_ids", (one[MASK].long().cumsum(1) - 1).clamp(min=0))
            if "logits_to_keep" in inspect.signature(twin.forward).parameters:
                one["logits_to_keep"] = 1
            with Setting(is_inside=True):
                logits: Tensor = twin.forward(**one, return_dict=True).logits[:, -1]
            return logits

        try:
            trial = Trial(self.model, lambda twin: first_logits(twin, 0))
            alone = trial.run(lambda twin: first_logits(twin, width - lengths[row]))
            trial.expect_same(alone, lambda _, x: x)
        except FINAL:
            raise
        except Exception as error:
            if not isinstance(error, Differs):  # The fault may lie in this call's arguments.
                return described(error)
            self.learned.routes[key] = cause = described(error)
            return cause
        if trial.is_telling:
            self.learned.routes[key] = None
        return None

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request | None:
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        names = [name for name in ("inputs", "input_ids") if given.get(name) is not None]
        if len(names) != 1 or len(given) != len(args) + len(kwargs):
            for name, value in given.items():
                if isinstance(value, JaggedTensor):
                    raise NotImplementedError(f"generate: {name} is jagged, but {_ONLY_IDS}")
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
            or ids.dim() != 2
            or mask.shape != ids.shape
            or mask.numel() == 0
            or torch.compiler.is_compiling()
        ):
            return False
        stream = Stream(mask == 1)
        return (
            stream.has_padding
            and all(stream.lengths)
            and not any(stream.rests)
            and bool((mask == stream.mask).all())
        )


_ONLY_IDS = (
    "only token ids may be. Pad other inputs with the model's processor. A model such as Whisper "
    "needs that in any case, since its encoder takes one fixed length"
)


def _check_prompts(ids: Tensor, mask: Any) -> None:
    if ids.dim() != 2 or ids.is_floating_point() or len(ids) == 0:
        raise ValueError(
            f"generate: expected token ids of shape (batch, j), but got {ids.dtype} of shape "
            f"{tuple(ids.shape)}" + (f". It is jagged, but {_ONLY_IDS}" if len(ids) else "")
        )
    if 0 in (lengths := host_lengths(ids).tolist()):
        raise ValueError(f"generate: no prompt may be empty, but prompt {lengths.index(0)} is")
    if mask is not None and not (
        isinstance(mask, JaggedTensor) and torch.equal(host_lengths(mask), host_lengths(ids))
    ):
        raise ValueError(
            f"generate: jagged prompts need a jagged {MASK} of their lengths or none, "
            f"but got shape {tuple(mask.shape)}"
        )
