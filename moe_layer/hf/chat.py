"""A conversation with a model, whose answers stream to stdout, and which goes on from the cache of the last one."""

from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import TextStreamer

from moe_layer.errors import InputError, UnsupportedError
from moe_layer.hf.transformers_internals import CACHE

# Whatever the model's generation config says: one sequence, on a cache that can be handed back.
_FIXED = {"num_beams": 1, "num_return_sequences": 1, "use_cache": True, "cache_implementation": None}
# In transformers these give wrong logits, and no error, when several tokens follow a filled cache.
_CANNOT_RESUME = ("jamba", "minimax")


class Answer(NamedTuple):
    read: int  # tokens of the prompt that were not in the cache
    seconds: list[float]  # until each new token
    interrupted: bool


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self.start, self.seconds, self.tokens, self.text = perf_counter(), list[float](), list[int](), ""

    def put(self, value: Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.seconds += [perf_counter() - self.start] * value.numel()
            self.tokens += value.flatten().tolist()
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.text += text
        super().on_finalized_text(text, stream_end)


class Chat:
    """`options` are `generate`'s. Without a chat template, the model continues the text so far."""

    def __init__(self, model: Any, tokenizer: Any, **options: Any) -> None:
        if not model.can_generate() or model.config.is_encoder_decoder:
            raise UnsupportedError(f"{type(model).__name__} is not a causal language model")
        self._model, self._tokenizer, self._options = model, tokenizer, _FIXED | options
        if model.generation_config.stop_strings:
            self._options["tokenizer"] = tokenizer
        self._messages: list[dict[str, str]] = []
        self._tokens: list[int] = []  # of the last prompt and its answer
        self._cache: Any = None
        self._cached: list[int] = []  # the tokens that it holds

    def answer(self, text: str) -> Answer:
        """Ctrl-C ends the answer, and what was printed of it stays in the conversation."""
        messages = [*self._messages, {"role": "user", "content": text}]
        prompt, streamer, interrupted = self._prompt(messages), _Streamer(self._tokenizer), False
        # A template may rewrite earlier turns, and an answer's text may be split into other tokens than it was made of.
        if prompt[:-1][: len(self._cached)] != self._cached:
            self._cache, self._cached = None, []
        read = len(prompt) - len(self._cached)
        try:
            self._generate(prompt, streamer)
        except KeyboardInterrupt:
            streamer.end()
            interrupted = True
        self._messages = [*messages, {"role": "assistant", "content": streamer.text}]
        self._tokens = prompt + streamer.tokens
        return Answer(read, streamer.seconds, interrupted)

    def _prompt(self, messages: list[dict[str, str]]) -> list[int]:
        if self._tokenizer.chat_template:
            prompt = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        elif self._tokens:
            prompt = self._tokens + self._tokenizer.encode("\n" + messages[-1]["content"], add_special_tokens=False)
        else:
            prompt = self._tokenizer.encode(messages[-1]["content"])
        if not prompt:
            raise InputError("the prompt is empty")
        return prompt

    def _generate(self, prompt: list[int], streamer: _Streamer) -> None:
        ids = torch.tensor([prompt], device=self._model.device)
        options = self._options | ({CACHE: self._cache} if self._cached else {})
        self._cache, self._cached = None, []  # an interrupted step leaves some layers a token ahead
        output = self._model.generate(
            ids, attention_mask=torch.ones_like(ids), streamer=streamer, return_dict_in_generate=True, **options
        )
        if (cache := output.get(CACHE)) is not None and self._model.config.model_type not in _CANNOT_RESUME:
            self._cache, self._cached = cache, output.sequences[0, : cache.get_seq_length()].tolist()
